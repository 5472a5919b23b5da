"""The lab's traps hold, so that a test of the product which passes in it means something."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.lab import (
    ACCESS_V4,
    Answer,
    ApiError,
    Cluster,
    Kubermatic,
    LabError,
    OpenVpn,
    Switch,
    Topology,
    eventually,
    find,
    node,
)
from tests.lab.addresses import GATEWAY
from tests.lab.programs import CHECKOUT

# A node's address, and its access address.
V4 = ("10.1.1.11", "10.254.1.11")
V6 = ("2001:db8::11", "fd00:254::11")
both_families = pytest.mark.parametrize(("address", "access"), [V4, V6], ids=["ipv4", "ipv6"])


def iptables(host, address, rule):
    host.run("ip6tables-nft" if ":" in address else "iptables-nft", "-t", "nat", *rule.split())


def program_pod(pod, address, access, masquerade=True):
    iptables(pod, address, f"-A OUTPUT -d {address} -p tcp -j DNAT --to-destination {access}")
    if masquerade:
        iptables(pod, address, "-A POSTROUTING -o tun0 -j MASQUERADE")
    if ":" in address:
        pod.ip(f"route add {address} dev tun0")


def program_gateway(gateway, address, access, masquerade=True):
    gateway.forward()
    iptables(gateway, address, f"-A PREROUTING -d {access} -j DNAT --to-destination {address}")
    if masquerade:
        iptables(gateway, address, "-A POSTROUTING ! -o tun0 -j MASQUERADE")


@both_families
def test_a_node_answers_once_both_ends_translate(topology, address, access):
    pod = topology.control_plane
    topology.serve("worker", address)
    topology.tunnel.push()
    assert pod.ask(address) is None

    program_pod(pod, address, access)
    assert pod.ask(address) is None

    program_gateway(topology.gateway, address, access)
    assert pod.call(address) == Answer("worker", address, 10250, GATEWAY[":" in address])
    with pod.stream(address) as stream:
        assert stream.echoes(1_000_000)
        topology.tunnel.down()
        assert not stream.echoes(timeout=0.1)


def test_there_is_no_way_back_without_the_pods_masquerade(topology, pod):
    topology.serve("worker", V4[0])
    topology.tunnel.push()
    program_pod(pod, *V4, masquerade=False)
    assert pod.ask(V4[0]) is None

    iptables(pod, V4[0], "-A POSTROUTING -o tun0 -j MASQUERADE")
    assert pod.ask(V4[0]) == "worker"


@both_families
def test_there_is_no_way_back_without_the_gateways_masquerade(topology, address, access):
    topology.tunnel.push()
    program_gateway(topology.gateway, address, access, masquerade=False)
    assert topology.control_plane.ask(access) is None

    iptables(topology.gateway, address, "-A POSTROUTING -o eth0 -j MASQUERADE")
    assert topology.control_plane.ask(access) == address


@both_families
def test_the_gateway_rejects_a_nodes_own_address(topology, pod, address, access):
    topology.serve("worker", address)
    topology.tunnel.push(address)
    with pytest.raises(ConnectionRefusedError):
        pod.stream(address)

    topology.let_through(address)
    assert pod.ask(address) == "worker"


def test_the_seed_refuses_at_once_and_counts_leaks(topology, pod):
    for _ in range(20):
        with pytest.raises(ConnectionRefusedError):
            pod.stream(V4[0])
    assert topology.leaked() == 0

    topology.silence_seed()
    with pytest.raises(TimeoutError):
        pod.stream(V4[1], timeout=0.1)
    assert topology.leaked() == 1


@both_families
def test_the_tunnel_can_come_late_flap_and_be_made_again(lab, address, access):
    topology = Topology(lab, connected=False, push_routes=True)
    topology.use_old_gateway()
    topology.serve("worker", address)
    tunnel, pod = topology.tunnel, topology.control_plane
    for mend, damage in [
        (tunnel.create, tunnel.down),
        (tunnel.up, tunnel.delete),
        (tunnel.create, tunnel.down),
    ]:
        assert pod.ask(access) is None
        mend()
        assert pod.ask(access) == "worker"
        damage()


def test_hosts_on_a_switch_reach_each_other(lab):
    switch, one, other = Switch(lab.host("switch")), lab.host("one"), lab.host("other")
    switch.plug(one, "192.0.2.1/24", "2001:db8::1/64")
    switch.plug(other, "192.0.2.2/24", "2001:db8::2/64")
    lab.listeners(other, "other")
    assert one.ask("192.0.2.2") == one.ask("2001:db8::2") == "other"


def test_no_host_has_a_way_out(api, topology):
    hosts = [*topology.lab.hosts, api.host]
    networks = {os.stat(f"/proc/{host.namespaces.pid}/ns/net").st_ino for host in hosts}
    assert len(networks) == len(hosts)
    assert os.stat("/proc/self/ns/net").st_ino not in networks

    # Each interface is one end of a veth whose other end is in the lab too.
    links = [link for host in topology.lab.hosts for link in json.loads(host.sh("ip -d -j link"))]
    cables = [link for link in links if link["link_type"] == "ether"]
    assert {link["linkinfo"]["info_kind"] for link in cables} == {"veth"}
    assert sorted(link["ifname"] for link in cables) == ["api0"] * 2 + ["eth0"] * 3 + ["pod0"] + ["tun0"] * 2
    assert api.host.sysctl("net.ipv4.ip_forward") == "0"


def test_each_host_has_its_own_run_directory(lab):
    one, other = lab.host("one"), lab.host("other")
    one.sh("touch /run/only-in-one")
    assert one.file("/run/only-in-one").exists()
    assert not other.file("/run/only-in-one").exists()
    assert not Path("/run/only-in-one").exists()


def test_each_command_does_the_same_from_a_warm_start_as_from_a_cold_one(lab):
    def results(host, **options):
        (host.directory / "nodes.json").write_text(json.dumps(node("worker", "10.1.1.11")))
        flags = ["--nodes=nodes.json", "--node-access-network", ACCESS_V4]
        for command in ("render", "prepare", "plan", "reconcile", "status", "doctor", "cleanup", "nonsense"):
            result = host.kubeletdnat(command, *flags, check=False, **options)
            yield result.returncode, result.stdout, result.stderr.count("\n"), host.netfilter()

    warm = list(results(lab.host("host")))
    assert warm == list(results(lab.host("host"), env={}))
    assert {status for status, *_ in warm} == {0, 1, 2}


def test_a_warm_start_ends_at_its_timeout(host):
    os.mkfifo(host.directory / "never")
    with pytest.raises(subprocess.TimeoutExpired):
        host.kubeletdnat("render", "--nodes=never", "--node-access-network", ACCESS_V4, timeout=0.3)


def test_a_process_has_the_programs_own_pid_and_exit_status(host):
    process = host.spawn("sh", "-c", "trap 'exit 7' TERM; echo up; sleep 60 & wait")
    process.wait_for_output("up")
    assert Path(f"/proc/{process.pid}/comm").read_text() == "sh\n"
    assert process.stop() == 7
    with pytest.raises(LabError, match="exited with 7"):
        process.wait_for_output("never")


ABANDONED_LAB = """
import os, time
from tests.lab import Lab
with Lab() as lab:
    host = lab.host("doomed")
    host.sh("setsid sleep 600 >/dev/null 2>&1 &")
    host.spawn("sleep", 600)
    print(lab.directory, os.readlink(f"/proc/{host.namespaces.pid}/ns/net"), flush=True)
    time.sleep(60)
"""


def processes_in(network):
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            if os.readlink(f"/proc/{pid}/ns/net") == network:
                found.append(Path(f"/proc/{pid}"))
    return found


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda s: s.name)
def test_nothing_is_left_behind(ending):
    # A shell's background job inherits an ignored SIGINT.
    command = ["env", "--default-signal=INT", sys.executable, "-c", ABANDONED_LAB]
    with subprocess.Popen(command, cwd=CHECKOUT, stdout=subprocess.PIPE, text=True) as owner:
        directory, network = owner.stdout.readline().split()
        processes = processes_in(network)
        owner.send_signal(ending)
    assert len(processes) >= 3
    # A zombie that waits for the machine's init has no namespace left.
    eventually(lambda: [process for process in processes if (process / "ns/net").exists()], equals=[])
    eventually(lambda: not Path(directory).exists())


def test_writes_are_counted_and_reads_are_not(host, backend):
    before = host.writes()
    assert host.netfilter() == {}
    assert host.sh("cat /proc/net/ip_tables_names") == ""
    assert host.writes() == before

    if backend == "nftables":
        host.nft("table ip theirs { chain marker { counter; }; }\n")
    else:
        host.run(f"{backend}-restore", input="*nat\n:marker - [0:0]\nCOMMIT\n")
    assert list(host.netfilter()) == [backend]
    assert "marker" in host.netfilter()[backend]
    assert host.writes() == before + 1


def test_a_sidecar_that_is_paused_during_a_write_does_not_keep_the_lock(host, api, flags):
    writing = host.directory / "writing"
    host.shim("iptables-nft-restore", f'touch {writing}; sleep 0.5; exec {find("iptables-nft-restore")} "$@"')
    sidecar = host.sidecar(*flags, "--backend", "iptables-nft").wait_ready()
    writing.unlink()
    api.add_node("worker", V4[0])
    eventually(writing.exists)
    with sidecar.paused():
        assert V4[0] in host.netfilter()["iptables-nft"]
        host.kubeletdnat("cleanup")
        assert host.netfilter() == {}


def test_code_in_this_process_can_enter_a_host(host):
    before = host.writes()
    with host.enter():
        subprocess.run(["iptables-legacy", "-N", "marker"], check=True)
    assert host.netfilter() == {"iptables-legacy": "# iptables filter\n:marker -\n"}
    assert host.writes() == before + 1
    assert host.file("/run/xtables.lock").exists()


@pytest.mark.parametrize("variant", ["iptables-nft", "iptables-legacy"])
def test_kubermatics_algorithm_reaches_a_node_and_then_rests(api, topology, pod, variant):
    topology.tunnel.push(ACCESS_V4)
    topology.add_node("worker", "10.1.1.11", "192.0.2.101", port=10255)
    kubermatic = Kubermatic(pod, variant)

    assert kubermatic.sync(api.list_nodes())
    rules = pod.netfilter()
    assert pod.ask("192.0.2.101", 10255) == "worker"
    assert not kubermatic.sync(api.list_nodes())
    assert pod.netfilter() == rules


@pytest.mark.parametrize(("token", "embed"), [(False, True), (False, False), (True, True), (True, False)])
def test_the_default_user_can_only_read_nodes(api, topology, token, embed):
    api.add_node("worker", "10.1.1.11")
    kubectl = ["kubectl", "--kubeconfig", api.kubeconfig(token=token, embed=embed)]
    assert topology.control_plane.run(*kubectl, "get", "nodes", "-o", "name").stdout == "node/worker\n"
    assert "Forbidden" in topology.gateway.run(*kubectl, "delete", "node", "worker", check=False).stderr

    api.grant("kubeletdnat", [])
    assert "Forbidden" in topology.gateway.run(*kubectl, "get", "nodes", check=False).stderr


def test_each_change_to_a_node_is_a_new_version(api):
    versions = [
        api.add_node("worker", "10.1.1.11", pod_cidrs="10.244.0.0/24"),
        api.set_addresses("worker", ["10.1.1.12", "2001:db8::12"], "192.0.2.1"),
        api.set_port("worker", 10255),
        api.set_ready("worker", False),
        api.heartbeat("worker"),
        api.heartbeat("worker"),
    ]
    assert len({version["metadata"]["resourceVersion"] for version in versions}) == len(versions)
    assert versions[-1]["status"]["conditions"][-1]["status"] == "False"


def test_many_nodes_of_a_given_size_come_and_go(api):
    api.add_nodes(node(f"worker-{n}", f"10.1.0.{n}", size=10_000) for n in range(1, 101))
    nodes = api.list_nodes()
    assert len(nodes) == 100
    assert 9_000 < len(json.dumps(nodes[0], separators=(",", ":"))) < 13_000
    api.reset()
    assert api.list_nodes() == []


def test_an_api_server_can_lose_its_history_and_its_newest_data(private_api):
    api = private_api
    old = api.add_node("old", "10.1.1.11")["metadata"]["resourceVersion"]
    api.etcd.backup()
    api.add_node("new", "10.1.1.12")
    api.stop()
    assert not api.ready()

    api.etcd.restore()
    api.compact()
    api.start()
    assert [item["metadata"]["name"] for item in api.list_nodes()] == ["old"]
    with pytest.raises(ApiError, match="410"):
        api.request("GET", f"/api/v1/nodes?resourceVersion={old}&resourceVersionMatch=Exact")


def test_openvpn_carries_both_families_and_can_be_restarted(lab):
    topology = Topology(lab, tunnel=OpenVpn, push_routes=True)
    topology.use_old_gateway()
    topology.serve("worker", V4[0], V6[0])
    tunnel, pod = topology.tunnel, topology.control_plane
    for access in (V4[1], V6[1]):
        with pod.stream(access, timeout=5) as stream:
            assert stream.echoes(1_000_000)

    for damage, mend in [(tunnel.down, tunnel.up), (tunnel.delete, tunnel.create)]:
        damage()
        assert pod.ask(V4[1]) is None
        mend()
        assert pod.ask(V4[1], timeout=5) == pod.ask(V6[1], timeout=5) == "worker"


def machine_settings():
    names = ["vm/overcommit_memory", "kernel/panic", "kernel/panic_on_oops", "kernel/hostname"]
    places = ["/var/lib/kubelet", "/var/log/pods", "/run/containerd", "/opt/containerd"]
    cgroups = {path for name in ("kube*", "k8s.io") for path in Path("/sys/fs/cgroup").rglob(name)}
    return [Path("/proc/sys", name).read_text() for name in names], list(map(os.path.exists, places)), cgroups


@pytest.mark.kubelet
def test_kubectl_reaches_a_real_pod_only_once_both_ends_translate(lab):
    before = machine_settings()
    cluster = Cluster(lab, V4[0])
    pod = cluster.pod
    assert "connection refused" in pod.exec("hostname", check=False).stderr
    assert "connection refused" in pod.logs(check=False).stderr
    with pytest.raises(LabError, match="connection refused"):
        pod.fetch()

    cluster.topology.tunnel.push()
    program_pod(cluster.control_plane, *V4)
    program_gateway(cluster.gateway, *V4)
    assert pod.exec("hostname").stdout == pod.fetch() == "hello\n"
    ticks = pod.logs().stdout.splitlines()
    assert ticks[0] == "tick 1"
    pod.follow_logs().wait_for_output(f"tick {len(ticks) + 5}\n")
    assert machine_settings() == before

    # A pod can reach the API server, as the product's image must.
    assert pod.exec("nc", cluster.api.address, str(cluster.api.port), "-e", "true").returncode == 0

    # The API server checks the kubelet's certificate, which does not name this second Node's address.
    cluster.api.add_node("impostor", "10.1.1.12")
    program_pod(cluster.control_plane, "10.1.1.12", V4[1])
    assert cluster.api.request("GET", "/api/v1/nodes/worker/proxy/healthz") == "ok"
    with pytest.raises(ApiError, match="certificate is valid for"):
        cluster.api.request("GET", "/api/v1/nodes/impostor/proxy/healthz")
