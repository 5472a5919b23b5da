"""How a node joins: its name, its key, its endpoint and its interface."""

import json
import stat

import pytest

from tests.lab import consistently, eventually
from tests.lab.mesh import ENDPOINT, INTERFACE, KEY, KEY_FILE, PATIENCE, made_up_key


def link_of(machine):
    found = machine.host.run("ip", "-json", "link", "show", INTERFACE, check=False).stdout
    return json.loads(found)[0] if found.strip() else {}


def test_a_node_waits_for_the_api_server_and_its_own_node_and_then_announces_itself(mesh, api):
    worker = mesh.add_worker("edge-01", register=False)
    worker.host.run("hostname", "EDGE-01")
    worker.filter("output", f"ip daddr {api.address} reject")
    agent = worker.start("--pod-cidr", worker.pod_cidrs[0], "--endpoint", "auto")
    agent.process.wait_for_output("list failed")
    worker.host.nft("delete table ip lab")
    agent.process.wait_for_output("waiting for our own Node")
    assert (agent.ready(), link_of(worker), worker.host.netfilter()) == (False, {}, {})

    worker.register(pod_cidrs=())
    agent.wait_ready()
    eventually(lambda: api.get_node("edge-01")["spec"].get("podCIDRs"), PATIENCE, equals=["10.244.11.0/24"])
    assert worker.annotations() == {
        "kubeletdnat.io/public-key": worker.wg("pubkey", input=worker.key_file.read_text()),
        "kubeletdnat.io/endpoint": "198.51.100.11:7838",
        "kubeletdnat.io/listen-port": "7838",
    }
    assert worker.annotations()[KEY] == worker.key
    assert link_of(worker)["ifalias"] == "kubeletdnat"
    assert worker.tunnel_addresses() == ["10.254.100.11"]

    announced = worker.annotations()
    api.delete_node("edge-01")
    worker.register(pod_cidrs="10.244.77.0/24")
    eventually(worker.annotations, PATIENCE, equals=announced)
    assert api.get_node("edge-01")["spec"]["podCIDRs"] == ["10.244.77.0/24"]


def test_the_name_comes_from_node_name_or_the_host_name_made_valid(mesh):
    worker, other = mesh.add_worker("rack-7-a"), mesh.add_worker("from-the-pod")

    def rename(name):  # in the host's own UTS namespace; `hostname` refuses what many machines are called
        worker.host.sh(f"printf %s '{name}' > /proc/sys/kernel/hostname")

    rename("Rack_7_A")
    worker.command("reconcile")
    assert (worker.annotations()[KEY], other.annotations()) == (worker.key, {})

    rename("rack 7!")
    refusal = worker.host.kubeletdnat("run", *worker.flags, check=False)
    assert refusal.returncode == 2
    assert "the host name 'rack 7!' is not a name under RFC 1123" in refusal.stderr

    worker.host.kubeletdnat("reconcile", *worker.flags, env={"NODE_NAME": "from-the-pod"})
    assert other.annotations()[KEY] == worker.key


def test_a_chosen_port_and_mtu_are_used_and_peers_follow(mesh):
    replica, worker = mesh.add_replica("replica"), mesh.add_worker("worker")
    worker.extra_flags += ["--listen-port", "51820", "--mtu", "1300"]
    mesh.start()
    assert (worker.wg("show", INTERFACE, "listen-port"), link_of(worker)["mtu"]) == ("51820", 1300)
    assert replica.peers()[worker.key].endpoint == f"{worker.address}:51820"


def test_a_change_of_address_is_announced_again_and_peers_follow(mesh):
    mover, other = mesh.add_worker("mover"), mesh.add_worker("other")
    mesh.start("--endpoint", "auto", "--resync-period", "1h")

    mover.host.sysctl("net.ipv4.conf.eth0.promote_secondaries", 1)
    mover.host.ip(f"address add 198.51.100.99/24 dev eth0\naddress delete {mover.address}/24 dev eth0")
    eventually(lambda: mover.annotations().get(ENDPOINT), PATIENCE, equals="198.51.100.99:7838")
    eventually(lambda: other.peers()[mover.key].endpoint, PATIENCE, equals="198.51.100.99:7838")
    mesh.wait_connected()

    # The MTU follows the underlay's, so that a full packet still passes.
    assert link_of(mover)["mtu"] == 1420
    for worker in mesh.workers:
        worker.host.ip("link set dev eth0 mtu 1400")
    eventually(lambda: [link_of(worker)["mtu"] for worker in mesh.workers], PATIENCE, equals=[1320, 1320])
    assert other.pod.stream(mover.pod_address, timeout=10).echoes(1_000_000, timeout=30)


def test_a_restart_keeps_the_key_the_interface_and_the_traffic(mesh, api):
    worker, other = mesh.add_worker("worker"), mesh.add_worker("other")
    mesh.start()
    assert stat.S_IMODE(worker.key_file.stat().st_mode) == 0o600
    stream = other.pod.stream(worker.pod_address, timeout=10)

    def state():
        return [
            worker.key_file.read_text(),
            worker.key,
            worker.helpers(),
            worker.wg_writes(),
            worker.host.writes(),
            api.get_node("worker")["metadata"]["resourceVersion"],
        ]

    worker.record_wg()
    before = state()
    worker.agent.kill()
    assert stream.echoes(100_000, timeout=30)
    worker.start().wait_ready()
    assert state() == before
    assert stream.echoes(100_000, timeout=30)

    # As after a reboot, only the file is left.
    key = worker.key
    worker.agent.stop()
    worker.command("cleanup")
    worker.start().wait_ready()
    assert worker.key == key
    mesh.wait_connected()


def test_a_damaged_key_file_is_an_error_and_is_never_replaced(mesh):
    worker = mesh.add_worker("worker")
    worker.key_file.parent.mkdir()
    worker.key_file.write_text(cut := made_up_key("cut")[:40])
    for command in ("run", "reconcile"):
        refusal = worker.host.kubeletdnat(command, *worker.flags, check=False)
        assert refusal.returncode == 2
        assert f"{KEY_FILE} does not hold a WireGuard key" in refusal.stderr
        assert cut not in refusal.stderr
    assert (worker.key_file.read_text(), worker.annotations(), link_of(worker)) == (cut, {}, {})


def test_wireguard_go_is_started_again_and_remembers_peers_behind_nat(mesh):
    replica, worker = mesh.add_replica("replica"), mesh.add_worker("worker", behind=mesh.add_nat())
    mesh.start("--resync-period", "200ms")
    if not replica.helpers():
        pytest.skip("this kernel has WireGuard")
    key = replica.key

    def survives(signal):
        scrape = replica.agent.metrics
        eventually(lambda: scrape().value("kubeletdnat_peers", handshake="fresh"), PATIENCE, equals=1)
        helpers = replica.helpers()
        replica.signal_helper(signal)
        eventually(lambda: (now := replica.helpers()) and not set(now) & set(helpers), PATIENCE)
        # The node's session is still young, so it would not call for two minutes.
        mesh.wait_connected()
        assert (replica.key, len(replica.helpers())) == (key, 1)

    survives("KILL")
    replica.agent.stop()
    replica.start("--resync-period", "200ms").wait_ready()  # it is no longer our child
    survives("KILL")
    assert worker.agent.metrics()["kubeletdnat_drift_repairs_total"] == 0


def test_a_hung_wireguard_go_that_an_earlier_agent_left_is_replaced(mesh):
    worker = mesh.add_worker("worker")
    worker.command("reconcile")
    if not (hung := worker.helpers()):
        pytest.skip("this kernel has WireGuard")
    worker.signal_helper("STOP")
    worker.start().wait_ready()
    eventually(lambda: set(worker.helpers()) & set(hung), equals=set())
    assert (worker.key, worker.wg("show", INTERFACE, "listen-port")) == (worker.annotations()[KEY], "7838")


def test_an_interface_or_a_port_that_is_somebody_elses_is_left_alone(mesh):
    worker = mesh.add_worker("worker")

    def complaint(*flags):
        result = worker.host.kubeletdnat("reconcile", *worker.flags, *flags, check=False)
        assert result.returncode == 1
        return result.stderr.splitlines()[-1]

    worker.host.run("wireguard-go", "theirs")
    private = made_up_key("theirs")
    config = (
        f"[Interface]\nPrivateKey={private}\nListenPort=7838\n[Peer]\nPublicKey={made_up_key('friend')}\n"
    )
    worker.wg("setconf", "theirs", "/dev/stdin", input=config)
    worker.host.ip("link set dev theirs up")
    before = worker.wg("showconf", "theirs"), worker.host.ip("route show dev theirs")

    assert "theirs is somebody else's WireGuard interface" in complaint("--vpn-interface", "theirs")
    assert "already in use" in complaint()
    worker.command("cleanup")
    assert (worker.wg("showconf", "theirs"), worker.host.ip("route show dev theirs")) == before


def test_a_failing_wg_leaves_the_tunnel_up_and_no_zombies(mesh):
    worker, other = mesh.add_worker("worker"), mesh.add_worker("other")
    mesh.start("--resync-period", "200ms")
    helpers, stream = worker.helpers(), other.pod.stream(worker.pod_address, timeout=10)
    failures = worker.host.directory / "failures"
    failures.touch()

    failing = worker.host.shim("wg", f"echo >> {failures}; echo out of memory >&2; exit 1")
    newcomer = made_up_key("newcomer")
    mesh.api.add_node("newcomer", "198.51.100.50", annotations={KEY: newcomer})
    eventually(lambda: len(failures.read_text()) >= 10, PATIENCE)
    assert stream.echoes(100_000, timeout=30)
    assert any("out of memory" in record["error"] for record in worker.agent.logs(level="error"))

    failing.unlink()
    eventually(lambda: newcomer in worker.peers(), PATIENCE)
    eventually(lambda: [task for task in worker.tasks() if task.state == "Z"], equals=[])
    consistently(lambda: worker.helpers() == helpers, 0.3)


def test_a_wireguard_go_that_cannot_start_is_explained_and_tried_again(mesh):
    worker = mesh.add_worker("worker")
    if worker.host.run("ip", "link", "add", "probe", "type", "wireguard", check=False).returncode == 0:
        pytest.skip("this kernel has WireGuard")
    attempts = worker.host.directory / "attempts"
    attempts.touch()
    broken = worker.host.shim("wireguard-go", f"echo >> {attempts}; echo no tun device; exit 1")
    agent = worker.start()
    eventually(lambda: len(attempts.read_text()) >= 4, PATIENCE)
    (record,) = agent.logs(level="error", step="link")
    assert "wireguard-go did not start: no tun device" in record["error"]
    assert not agent.ready()

    broken.unlink()
    agent.wait_ready()
    assert len(worker.helpers()) == 1
    eventually(lambda: [task for task in worker.tasks() if task.state == "Z"], equals=[])
