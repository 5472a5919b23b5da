"""Remote networks with real packets, where the seed answers for the very same addresses."""

import json
import re
import socket

import pytest

from tests.integration.connects import begin_connect, is_reset, who_answers
from tests.integration.files import from_file
from tests.lab import ACCESS_V4, ACCESS_V6, LAYOUTS, Topology, eventually, manifests, node
from tests.lab.addresses import API_SERVER, POD, TUNNEL_GATEWAY
from tests.lab.capture import Capture
from tests.lab.listeners import Stream
from tests.lab.openvpn import OpenVpnHub
from tests.lab.release import NEW, OLD

PODS, SERVICES, SERVICES6 = "10.244.0.0/16", "10.96.0.0/12", "fd00:96::/108"
REMOTE = ["--remote-network", f"{PODS},{SERVICES}", "--remote-network", SERVICES6]
WEBHOOK, WEBHOOK6, TWIN, DATABASE = "10.100.0.20", "fd00:96::20", "10.244.3.4", "10.96.0.30"
SEED6, POD6 = "fd00:1ab::1", "fd00:1ab::2"
PORTS = (53, 443, 2379, 5432, 10250)


@pytest.fixture
def pod(lab, topology):
    """It has an address among the remote pods', and its seed answers as `seed`."""
    seed = lab.listeners(topology.seed, "seed")
    topology.listeners.register("hosted", WEBHOOK, WEBHOOK6, TWIN, DATABASE)
    for port in PORTS:
        seed.listen(port)
        topology.listeners.listen(port)
    topology.seed.ip("\n".join(f"address add {address} dev lo" for address in (WEBHOOK, TWIN, DATABASE)))
    topology.seed.ip("route add 10.244.3.7 dev pod0")
    topology.control_plane.ip("address add 10.244.3.7/24 dev eth0")
    for host in (topology.control_plane, topology.gateway):
        host.sysctl("net.ipv4.conf.all.rp_filter", 1)
    return topology.control_plane


@pytest.fixture
def dual_pod(topology, pod):
    """The seed has IPv6 too, and is the pod's default route there."""
    topology.seed.ip(f"address add {SEED6}/64 dev pod0 nodad\naddress add {WEBHOOK6} dev lo")
    pod.ip(f"address add {POD6}/64 dev eth0 nodad\nroute add default via {SEED6}")
    assert pod.ask(WEBHOOK6, 443, 10) == "seed"
    return pod


def reconcile(topology, *flags, nodes=()):
    for host, role in ((topology.gateway, "gateway"), (topology.control_plane, "control-plane")):
        host.kubeletdnat("reconcile", *from_file(host, *nodes), "--role", role, *flags)


def is_green(pod, target, *flags):
    result = pod.kubeletdnat("doctor", target, *from_file(pod), *REMOTE, *flags, "-o", "json", check=False)
    return json.loads(result.stdout)["ok"]


@pytest.mark.parametrize("backend", LAYOUTS)
def test_what_the_pod_dials_is_the_hosted_clusters_but_for_what_is_kept_local(topology, pod, backend):
    assert (pod.ask(WEBHOOK, 443), pod.ask(TWIN, 443)) == ("seed", "seed")
    flags = [*REMOTE, "--backend", backend, "--keep-local", f"{DATABASE}:5432,:10250,10.244.3.0/29"]
    reconcile(topology, *flags)

    for address in (WEBHOOK, WEBHOOK6, DATABASE):
        answer = pod.call(address, 443)
        assert (answer.name, answer.address, answer.port) == ("hosted", address, 443)
    assert pod.ask(WEBHOOK, 5432) == "hosted"
    kept = [(WEBHOOK, 53), (WEBHOOK, 2379), (DATABASE, 5432), (WEBHOOK, 10250), (TWIN, 443)]
    assert {pod.ask(*destination) for destination in kept} == {"seed"}

    for host, role in ((pod, "control-plane"), (topology.gateway, "gateway")):
        writes = host.writes()
        host.kubeletdnat("plan", *from_file(host), "--role", role, *flags, "--exit-code")
        host.kubeletdnat("reconcile", *from_file(host), "--role", role, *flags)
        assert host.writes() == writes
        host.kubeletdnat("cleanup")
        assert (host.netfilter(), host.sh("ip route show proto 107; ip -6 route show proto 107")) == ({}, "")
    assert pod.ask(WEBHOOK, 443) == "seed"


@pytest.mark.parametrize("backend", LAYOUTS)
def test_in_ipv6_too_what_is_kept_local_stays_and_nothing_else_leaks(topology, dual_pod, backend):
    pod = dual_pod
    topology.seed.ip("address add fc00:96::20 dev lo")
    more = ["--backend", backend, "--keep-local", f"[{WEBHOOK6}]:5432", "--no-routes"]
    reconcile(topology, *REMOTE, *more)
    topology.tunnel.push(ACCESS_V4, "250.244.0.0/16", "250.96.0.0/12", "fc00:96::/108")
    answers = [pod.ask(WEBHOOK6, port, 10) for port in (443, 53, 2379, 5432)]
    assert answers == ["hosted", "seed", "seed", "seed"]
    assert is_green(pod, f"[{WEBHOOK6}]:443", *more)
    topology.tunnel.down()
    assert (pod.ask(WEBHOOK6, 443, 0.2), pod.ask(WEBHOOK6, 2379)) == (None, "seed")
    assert not is_green(pod, f"[{WEBHOOK6}]:443", *more)


@pytest.mark.parametrize("backend", LAYOUTS)
def test_udp_and_callers_and_streams_that_are_kept_local_are_left_alone(lab, topology, pod, backend):
    with (
        pod.socket() as server,
        topology.seed.socket() as caller,
        topology.seed.socket(socket.AF_INET, socket.SOCK_DGRAM) as collector,
        pod.socket(socket.AF_INET, socket.SOCK_DGRAM) as reporter,
        pod.stream(DATABASE, 2379) as database,
    ):
        server.bind(("10.244.3.7", 6443))
        server.listen()
        caller.bind((TWIN, 0))
        caller.connect(("10.244.3.7", 6443))
        collector.bind((WEBHOOK, 8125))
        reconcile(topology, *REMOTE, "--backend", backend)

        for end in (caller, collector):
            end.settimeout(5)
        with server.accept()[0] as watch:
            watch.send(b"an event")  # conntrack's first sight of this stream
            assert caller.recv(100) == b"an event"
        reporter.sendto(b"a figure", (WEBHOOK, 8125))
        assert collector.recv(100) == b"a figure"
        assert database.echoes()
    lab.listeners(pod, "pod", 8090)
    assert (topology.seed.ask("10.244.3.7", 8090), pod.ask(TWIN, 443)) == ("pod", "hosted")


def test_a_connection_from_before_our_rules_is_reset_and_named(topology, pod):
    with pod.stream(DATABASE, 5432) as early, pod.stream(WEBHOOK, 2379) as etcd:
        said = pod.kubeletdnat("reconcile", *from_file(pod), *REMOTE).stderr
        assert (is_reset(early), etcd.echoes(), "--keep-local" in said) == (True, True, False)
        (warning,) = (record for record in map(json.loads, said.splitlines()) if "captures" in record["msg"])
        assert warning["destinations"] == [f"{DATABASE}:5432"]
        reconcile(topology, *REMOTE)
        with pod.stream(WEBHOOK, 443):
            again = pod.kubeletdnat("reconcile", *from_file(pod), *REMOTE, "--keep-local", ":5432")
        assert "captures" not in again.stderr


@pytest.mark.parametrize("backend", LAYOUTS)
def test_a_node_network_reaches_every_port_and_no_node_captures_what_is_kept_local(topology, pod, backend):
    topology.serve("worker", "10.1.1.11")
    nodes = [node("worker", "10.1.1.11"), node("etcd", WEBHOOK, port=2379), node("db", DATABASE, port=5432)]
    more = ["--remote-network", "10.1.0.0/16", "--keep-local", DATABASE, "--backend", backend]
    more += ["--allowed-port", "any"]
    reconcile(topology, *REMOTE, *more, nodes=nodes)
    assert (pod.ask("10.1.1.11"), pod.ask("10.1.1.11", 443)) == ("worker", "worker")
    assert (pod.ask(WEBHOOK, 2379), pod.ask(DATABASE, 5432)) == ("seed", "seed")
    assert "is kept local" in pod.kubeletdnat("status", *from_file(pod, *nodes), *REMOTE, *more).stdout


@pytest.mark.parametrize("routes", [[], ["--no-routes"]], ids=["routes", "no-routes"])
@pytest.mark.parametrize("backend", LAYOUTS)
def test_with_the_tunnel_down_nothing_reaches_the_seed(topology, pod, backend, routes):
    topology.seed.ip("address add 250.100.0.20 dev lo")
    reconcile(topology, *REMOTE, "--backend", backend, *routes)
    topology.tunnel.down()
    assert (pod.ask(WEBHOOK, 443), pod.ask(WEBHOOK, 2379)) == (None, "seed")


@pytest.mark.parametrize("backend", LAYOUTS)
def test_what_is_kept_local_never_enters_the_tunnel(topology, pod, backend):
    reconcile(topology, *REMOTE, "--backend", backend)
    topology.gateway.ip(f"address add {DATABASE} dev lo")
    topology.lab.listeners(topology.gateway, "impostor", 2379)
    topology.tunnel.push(SERVICES)
    assert (pod.ask(DATABASE, 2379), pod.ask(WEBHOOK, 443)) == (None, "hosted")


@pytest.mark.parametrize("backend", LAYOUTS)
def test_the_gateway_forwards_to_nothing_that_was_not_listed(topology, pod, backend):
    strangers = {"192.0.2.0/24": "192.0.2.9", SERVICES: WEBHOOK, "2001:db8::/32": "2001:db8::9"}
    topology.gateway.nft(
        "table inet lab_cni { chain out { type nat hook postrouting priority 110; masquerade; }; }"
    )
    for network in strangers:
        topology.let_through(network)
        topology.tunnel.push(network)
    topology.gateway.forward()
    flags = [*from_file(topology.gateway), "--role", "gateway", "--backend", backend]
    topology.gateway.kubeletdnat("reconcile", *flags)
    assert all(pod.ask(address, 443) for address in strangers.values())

    topology.gateway.kubeletdnat("reconcile", *flags, "--remote-network", SERVICES)
    assert not any(pod.ask(address, 443, 0.2) for address in strangers.values())
    pod.ip(f"route add 250.0.0.0/8 via {TUNNEL_GATEWAY[0]}")
    assert (pod.ask("250.100.0.20", 443), pod.ask("250.244.3.4", 443, 0.2)) == ("hosted", None)


@pytest.mark.parametrize("backend", LAYOUTS)
def test_a_given_transit_network_and_the_narrowest_remote_network_win(topology, pod, backend):
    wide, narrow = "10.0.0.0/8=240.0.0.0/8", f"{WEBHOOK}/32=198.51.100.7/32"
    reconcile(topology, "--remote-network", f"{wide},{narrow}", "--backend", backend)
    assert (pod.ask(WEBHOOK, 443), pod.ask(TWIN, 443)) == ("hosted", "hosted")
    tracked = pod.sh("conntrack --dump")
    assert ("src=198.51.100.7 " in tracked, "src=240.244.3.4 " in tracked) == (True, True)


@pytest.mark.parametrize("route", ["250.100.0.0/24", "250.0.0.0/8"])
def test_a_transit_network_that_is_in_use_here_is_refused(pod, route):
    pod.ip(f"route add {route} dev eth0")
    result = pod.kubeletdnat("reconcile", *from_file(pod), *REMOTE, check=False)
    assert (result.returncode, pod.netfilter()) == (2, {})
    assert f"overlaps the local network {route}; give another" in result.stderr


def test_damage_is_repaired_and_a_connect_that_began_meanwhile_succeeds(topology, dual_pod, flags, backend):
    ends = topology.start_both(*flags, *REMOTE, "--backend", backend, "--resync-period", "500ms")
    # So a stray SYN is tracked and never answered, at either end.
    topology.silence_seed()
    dual_pod.nft("table inet lab_track { chain out { type nat hook output priority 0; ct state new; }; }")
    for transit in ("250.96.0.0/12", "fc00:96::/108"):
        topology.let_through(transit)
        topology.nodes.ip(f"route add blackhole {transit} table local")
    addresses = ["10.100.0.21", "fd00:96::21"]
    for end in ends:
        with end.paused():
            end.host.kubeletdnat("cleanup")
            waiting = [begin_connect(dual_pod, address) for address in addresses]
            eventually(lambda host=end.host: host.sh("conntrack --dump").count("SYN_SENT") >= 2)
        assert [who_answers(each, 30) for each in waiting] == addresses


def test_one_deleted_rule_or_route_comes_back_in_both_families(topology, pod, flags, backend):
    topology.start_both(*flags, *REMOTE, "--backend", backend, "--resync-period", "500ms")
    for host in (pod, topology.gateway):
        whole = host.netfilter()
        if backend == "nftables":
            listing = host.sh("nft --handle list chain inet kubeletdnat translate")
            handles = re.findall(r"prefix to .* # handle (\d+)", listing)
            host.nft("\n".join(f"delete rule inet kubeletdnat translate handle {n}" for n in handles))
            assert len(handles) == 3
        for tool in (backend, backend.replace("ip", "ip6")) if backend != "nftables" else ():
            rule = re.search(r"-A (.*NETMAP.*)", host.sh(f"{tool} -t nat -S"))[1]
            host.sh(f"{tool} -t nat -D {rule}")
        eventually(host.netfilter, equals=whole)
    pod.ip("route delete 250.96.0.0/12 dev tun0\nroute delete fc00:96::/108 dev tun0")
    eventually(lambda: (pod.ask(WEBHOOK, 443), pod.ask(WEBHOOK6, 443)), equals=("hosted", "hosted"))


def test_a_restart_writes_nothing_and_streams_outlive_a_change_of_flags_or_backend(
    topology, pod, flags, backend
):
    for number in range(1, 5):
        topology.add_node(f"worker-{number}", f"10.1.1.{number}")
    # With a tree of chains, and with the API server inside a remote network.
    flags = [*flags, *REMOTE, "--remote-network", f"{API_SERVER}/24", "--max-chain-rules", 2]
    hosts, other = (pod, topology.gateway), "iptables-nft" if backend == "nftables" else "nftables"

    def run(*more):
        for end in topology.start_both(*flags, *more):
            end.stop()
        return [host.writes() for host in hosts]

    writes = run("--backend", backend)
    with pod.stream(WEBHOOK, 443) as webhook, pod.stream(WEBHOOK6, 443) as webhook6:
        assert run() == writes
        run("--backend", other, "--remote-network", "10.1.0.0/16")
        assert (webhook.echoes(), webhook6.echoes(), pod.ask("10.1.1.1", 443)) == (True, True, "worker-1")
    assert [list(host.netfilter()) for host in hosts] == [[other], [other]]


def test_the_release_takes_back_both_ends_and_leaves_nothing_of_remote_networks(topology, pod, backend):
    topology.serve("worker", "10.1.1.11")
    hosts, nodes = (pod, topology.gateway), [node("worker", "10.1.1.11")]

    def run(version, *flags):
        pod.version = topology.gateway.version = version
        reconcile(topology, "--backend", backend, *flags, nodes=nodes)
        return [(host.netfilter(), host.sh("ip route show table all proto 107")) for host in hosts]

    released = run(OLD)
    with pod.stream("10.1.1.11") as logs:
        run(NEW, *REMOTE)
        assert (pod.ask(WEBHOOK, 443), pod.ask(WEBHOOK6, 443)) == ("hosted", "hosted")
        assert run(OLD) == released
        assert (logs.echoes(), pod.ask("10.1.1.11"), pod.ask(WEBHOOK, 443)) == (True, "worker", "seed")


@pytest.mark.parametrize("backend", LAYOUTS)
def test_a_gateway_with_both_flags_serves_a_control_plane_that_moves_on_from_route(topology, pod, backend):
    gateway = ["--role", "gateway", "--route", SERVICES, "--remote-network", SERVICES, "--backend", backend]
    topology.let_through(SERVICES)
    topology.gateway.kubeletdnat("reconcile", *from_file(topology.gateway), *gateway)
    for flag in ("--route", "--remote-network"):
        pod.kubeletdnat("reconcile", *from_file(pod), flag, SERVICES, "--backend", backend)
        assert pod.ask(WEBHOOK, 443) == "hosted"


def test_a_fin_that_outlives_its_entry_stays_out_of_the_seed(topology, pod, backend):
    worker = "10.1.1.11"
    topology.listeners.register("worker", worker)
    reconcile(topology, *REMOTE, "--backend", backend, nodes=[node("worker", worker)])
    topology.seed.nft(
        "table ip lab_strays { chain count { type filter hook prerouting priority raw; "
        f"ip daddr {{ {WEBHOOK}, {worker} }} counter; }}; }}\n"
    )
    with pod.stream(DATABASE, 2379) as local:
        with pod.stream(WEBHOOK, 443), pod.stream(worker):
            pod.sh("conntrack --flush")
        assert local.echoes()  # and any FIN has arrived by now
    assert "counter packets 0 " in topology.seed.nft("list table ip lab_strays\n")


def test_a_stream_with_the_seed_that_meets_an_old_entry_outlives_our_start(topology, pod, backend):
    """With no rules conntrack stops following, so it takes this stream for the last one from that port."""

    def from_one_port():
        connection = pod.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        connection.bind(("", 40000))
        connection.settimeout(10)
        connection.connect((DATABASE, 2379))
        return Stream(connection)

    reconcile(topology, *REMOTE, "--backend", backend)
    from_one_port().close()
    eventually(lambda: "TIME_WAIT" in pod.sh("conntrack --dump -p tcp --sport 40000"))
    pod.kubeletdnat("cleanup")
    with from_one_port() as local:
        reconcile(topology, *REMOTE, "--backend", backend)
        assert local.echoes()


def test_a_stream_with_the_seed_that_conntrack_will_not_pick_up_outlives_our_start(topology, pod, backend):
    pod.sysctl("net.netfilter.nf_conntrack_tcp_loose", 0)
    with pod.stream(DATABASE, 2379) as local:
        reconcile(topology, *REMOTE, "--backend", backend)
        assert local.echoes()


def packets_for(capture, *addresses):
    return [packet for packet in capture.packets if packet.destination in addresses]


@pytest.mark.parametrize("picks_up", [1, 0], ids=["taken-as-new", "invalid"])
def test_a_stream_that_loses_its_entry_sends_nothing_to_anybody(topology, dual_pod, backend, picks_up):
    pod = dual_pod
    pod.sysctl("net.netfilter.nf_conntrack_tcp_loose", picks_up)
    reconcile(topology, *REMOTE, "--backend", backend)
    with (
        pod.socket() as server,
        topology.seed.socket() as caller,
        pod.stream(DATABASE, 2379) as etcd,
        pod.stream(WEBHOOK, 443) as webhook,
        pod.stream(WEBHOOK6, 443, 10) as webhook6,
    ):
        server.bind(("10.244.3.7", 6443))
        server.listen()
        caller.bind((TWIN, 0))
        caller.settimeout(5)
        caller.connect(("10.244.3.7", 6443))
        with server.accept()[0] as watch, Capture(topology.seed, topology.gateway) as capture:
            pod.sh("conntrack --flush")
            for stream in (webhook, webhook6):
                stream.socket.send(b"a Secret under review")
                assert not picks_up or is_reset(stream)
            watch.send(b"an event")
            assert (caller.recv(100), etcd.echoes()) == (b"an event", True)
            pod.sh("conntrack --flush")
            watch.close()
            assert caller.recv(100) == b""
    assert (capture.shows(b"a Secret"), packets_for(capture, WEBHOOK, WEBHOOK6)) == (False, [])


@pytest.mark.parametrize("picks_up", [1, 0], ids=["taken-as-new", "invalid"])
def test_nor_does_one_from_a_lowered_range_of_source_ports(topology, pod, backend, picks_up):
    pod.sysctl("net.ipv4.ip_local_port_range", "20000 29999")
    pod.sysctl("net.netfilter.nf_conntrack_tcp_loose", picks_up)
    reconcile(topology, *REMOTE, "--backend", backend)
    with (
        pod.stream(DATABASE, 2379) as etcd,
        pod.stream(WEBHOOK, 443) as webhook,
        Capture(topology.seed, topology.gateway) as capture,
    ):
        pod.sh("conntrack --flush")
        webhook.socket.send(b"a Secret under review")
        assert not picks_up or is_reset(webhook)
        assert etcd.echoes()  # and any stray has arrived by now
    assert (capture.shows(b"a Secret"), packets_for(capture, WEBHOOK)) == (False, [])
    pod.kubeletdnat("plan", *from_file(pod), *REMOTE, "--backend", backend, "--exit-code")


@pytest.mark.parametrize("loss", ["interface-down", "flush"])
def test_a_stream_that_loses_its_entry_while_it_only_waits_is_reset(topology, dual_pod, flags, loss):
    pod = dual_pod
    topology.start_both(*flags, *REMOTE, "--resync-period", "500ms" if loss == "flush" else "1h")
    with (
        pod.stream(DATABASE, 2379) as etcd,
        pod.stream(WEBHOOK, 443) as webhook,
        pod.stream(WEBHOOK6, 443, 10) as webhook6,
        Capture(topology.seed) as capture,
    ):
        if loss == "flush":
            pod.sh("conntrack --flush")
        else:
            topology.tunnel.down()  # the kernel forgets what it has masqueraded as that interface
        assert (is_reset(webhook), is_reset(webhook6), etcd.echoes()) == (True, True, True)
    assert packets_for(capture, WEBHOOK, WEBHOOK6) == []


def test_in_a_sealed_pod_a_late_fin_for_a_node_stays_out_of_the_seed(topology, dual_pod, backend):
    worker = ["10.1.1.11", "2001:db8:1::11"]
    topology.serve("worker", *worker)
    more = ["--node-access-network", ACCESS_V6, "--seal", "--backend", backend]
    reconcile(topology, *more, nodes=[node("worker", worker)])
    with dual_pod.stream(DATABASE, 2379) as etcd, Capture(topology.seed) as capture:
        with dual_pod.stream(worker[0]), dual_pod.stream(worker[1], timeout=10):
            dual_pod.sh("conntrack --flush")
        assert etcd.echoes()  # and any FIN has arrived by now
    assert packets_for(capture, *worker) == []


@pytest.mark.parametrize("backend", LAYOUTS)
def test_after_prepare_a_connect_waits_for_the_tunnel_and_never_enters_the_seed(topology, dual_pod, backend):
    pod, flags = dual_pod, ["--node-access-network", ACCESS_V4, *REMOTE, "--backend", backend]
    topology.tunnel.delete()
    topology.gateway.kubeletdnat("reconcile", *from_file(topology.gateway), "--role", "gateway", *REMOTE)
    with Capture(topology.seed) as capture:
        pod.kubeletdnat("prepare", *flags, "--kubeconfig", "not-there-yet")
        waiting = [begin_connect(pod, address) for address in (WEBHOOK, WEBHOOK6)]
        assert pod.ask(DATABASE, 2379) == "seed"
        topology.tunnel.create()
        pod.sidecar(*flags, "--master", "http://127.0.0.1:1")
        assert [who_answers(each, 30) for each in waiting] == ["hosted", "hosted"]
    assert packets_for(capture, WEBHOOK, WEBHOOK6) == []


def test_prepare_keeps_a_routed_network_out_of_the_seed_too(topology, pod):
    topology.tunnel.delete()
    assert pod.ask(WEBHOOK, 443) == "seed"
    pod.kubeletdnat("prepare", "--node-access-network", ACCESS_V4, "--route", SERVICES)
    assert pod.ask(WEBHOOK, 443) is None


def test_prepare_changes_nothing_in_a_programmed_pod_or_without_a_remote_network(topology, pod, backend):
    flags = ["--node-access-network", ACCESS_V4, "--backend", backend]
    pod.kubeletdnat("prepare", *flags)
    assert pod.netfilter() == {}

    topology.serve("worker", "10.1.1.11")
    reconcile(topology, *REMOTE, "--backend", backend, nodes=[node("worker", "10.1.1.11")])
    writes = pod.writes()
    with pod.stream(WEBHOOK, 443) as webhook:
        pod.kubeletdnat("prepare", *flags, *REMOTE)
        assert (pod.writes(), webhook.echoes(), pod.ask("10.1.1.11")) == (writes, True, "worker")


@pytest.mark.parametrize("client_to_client", [True, False], ids=["client-to-client", "through-the-kernel"])
def test_an_openvpn_server_carries_the_transit_networks_that_it_routes(lab, client_to_client):
    routed = [ACCESS_V4, "250.96.0.0/12", "fc00:96::/108"]
    topology = Topology(
        lab, tunnel=OpenVpnHub, hub=lab.host("hub"), routed=routed, client_to_client=client_to_client
    )
    topology.serve("hosted", WEBHOOK, WEBHOOK6, TWIN, port=443)
    reconcile(topology, *REMOTE)
    pod = topology.control_plane
    assert (pod.ask(WEBHOOK, 443, 10), pod.ask(WEBHOOK6, 443, 10)) == ("hosted", "hosted")
    assert pod.ask(TWIN, 443) is None
    if client_to_client:  # once, since doctor waits for an answer
        assert [is_green(pod, f"{address}:443") for address in (WEBHOOK, TWIN)] == [True, False]


def test_the_manifests_have_remote_networks_off_and_take_them_at_both_ends(topology, pod, tmp_path):
    gateway, parts = topology.gateway, {"vpn/cluster": topology.gateway, "vpn/control-plane": pod}

    def apply(part, objects):
        flags, values = manifests.settings(objects)
        role = [flag for flag in flags if flag.startswith("--role")]
        parts[part].kubeletdnat("reconcile", *from_file(parts[part]), *role, env=values)
        return values

    for part in parts:
        assert apply(part, manifests.build(part))["KUBELETDNAT_REMOTE_NETWORK"] == ""
    assert pod.ask(WEBHOOK, 443) == "seed"

    given = {
        "KUBELETDNAT_REMOTE_NETWORK": f"{SERVICES}=240.0.0.0/12,{SERVICES6}",
        "KUBELETDNAT_KEEP_LOCAL": ":5432",
    }
    edited = {
        part: manifests.build(manifests.edited(tmp_path / part, part, given, more))
        for part, more in (("vpn/control-plane", []), ("vpn/cluster", ["forwarding"]))
    }
    (workload,) = manifests.of_kind(edited["vpn/cluster"], "Deployment")
    (forwarding,) = workload["spec"]["template"]["spec"]["initContainers"]
    gateway.run(*forwarding["command"], env=manifests.settings(edited["vpn/cluster"])[1])
    assert gateway.sh("cat /proc/sys/net/ipv6/conf/all/forwarding") == "1\n"
    for part in parts:
        apply(part, edited[part])
    assert [pod.ask(WEBHOOK, 443), pod.ask(WEBHOOK6, 443), pod.ask(WEBHOOK, 5432)] == [
        "hosted",
        "hosted",
        "seed",
    ]


@pytest.mark.parametrize("backend", LAYOUTS)
def test_the_api_server_stays_local_inside_a_remote_network(topology, pod, flags, backend):
    everything = [
        "--remote-network",
        f"{API_SERVER}/24,{POD}/24",
        "--backend",
        backend,
        "--watch-timeout",
        "1s",
    ]
    pod.kubeletdnat("reconcile", *from_file(pod), *everything)  # which does not know where that server is
    sidecar, _ = topology.start_both(*flags, *everything)
    topology.add_node("worker", "10.1.1.11")
    eventually(lambda: pod.ask("10.1.1.11"), equals="worker")
    assert sidecar.metrics().value("kubeletdnat_drift_repairs_total", step="rules") == 0


@pytest.mark.parametrize("mended", [[*REMOTE, "--keep-local", ":5432"], []], ids=["kept-local", "removed"])
@pytest.mark.parametrize("backend", LAYOUTS)
def test_a_captured_database_is_freed_without_the_api_server_that_needs_it(topology, pod, backend, mended):
    topology.serve("worker", "10.1.1.11")
    reconcile(topology, *REMOTE, "--backend", backend, nodes=[node("worker", "10.1.1.11")])
    assert pod.ask(DATABASE, 5432) == "hosted"
    pod.sidecar("--node-access-network", ACCESS_V4, "--master", "http://127.0.0.1:1", *mended)
    eventually(lambda: pod.ask(DATABASE, 5432), equals="seed")
    assert pod.ask("10.1.1.11") == "worker"


def test_remote_networks_need_no_list_of_nodes_and_follow_a_late_tunnel(topology, pod):
    topology.tunnel.delete()
    topology.gateway.kubeletdnat("reconcile", *from_file(topology.gateway), "--role", "gateway", *REMOTE)
    pod.sidecar("--node-access-network", ACCESS_V4, "--master", "http://127.0.0.1:1", *REMOTE)
    eventually(lambda: pod.ask(WEBHOOK, 443) is None)
    topology.tunnel.create()
    eventually(lambda: pod.ask(WEBHOOK, 443), equals="hosted")


@pytest.mark.parametrize("role", ["control-plane", "gateway"])
def test_what_render_prints_is_what_reconcile_writes(host, role):
    flags = [*from_file(host), *REMOTE, "--role", role, "--no-routes", "--keep-local", f"[{WEBHOOK6}]:80"]
    host.forward()
    for format, tool in (("iptables", "iptables-nft-restore"), ("ip6tables", "ip6tables-nft-restore")):
        host.run(tool, "--noflush", input=host.kubeletdnat("render", *flags, "--format", format).stdout)
    host.kubeletdnat("plan", *flags, "--exit-code")
    document = json.loads(host.kubeletdnat("render", *flags, "--format", "json").stdout)
    assert {"network": SERVICES6, "transit": "fc00:96::/108"} in document["remoteNetworks"]
