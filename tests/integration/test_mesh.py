"""The whole mesh at work, in both families and on every backend. Each test leaves it as it was.

replica-a (with the API server) --+-- public
replica-b ------------------------+-- NAT --+-- home-a
                                            +-- home-b
"""

import itertools
import json
import socket

import pytest

from tests.lab import ApiServer, Kubelet, Lab, access_address, eventually
from tests.lab.capture import Capture
from tests.lab.mesh import INTERFACE, PATIENCE, Mesh

SECRET = b"nobody on the underlay may read this"


@pytest.fixture(scope="module")
def mesh():
    with Lab() as lab:
        mesh = Mesh(lab, families=(4, 6))
        first = mesh.add_replica("replica-a")
        mesh.api = ApiServer(first.host)
        mesh.add_replica("replica-b").extra_flags += ["--backend", "iptables-legacy"]
        mesh.add_worker("public").extra_flags += ["--backend", "nftables"]
        nat = mesh.add_nat()
        for name, backend in (("home-a", "iptables-nft"), ("home-b", "iptables-legacy")):
            worker = mesh.add_worker(name, behind=nat, register=False)
            worker.register(external=nat.outside)
            worker.extra_flags += ["--backend", backend, "--endpoint", "auto"]
        for machine in mesh.replicas + mesh.workers:
            machine.record_wg()
        mesh.start("--log-debug", "--resync-period", "3s")
        yield mesh


def capture(mesh):
    return Capture(*(segment.switch.host for segment in mesh.segments))


def tell_secret(host, address):
    with host.stream(address, timeout=10) as stream:
        stream.socket.sendall(SECRET)
        assert stream.socket.recv(len(SECRET), socket.MSG_WAITALL) == SECRET


def test_pods_reach_pods_on_other_nodes_and_keep_their_source(mesh):
    for caller, called in itertools.permutations(mesh.workers, 2):
        for source, to in zip(caller.pod_addresses, called.pod_addresses, strict=True):
            with caller.pod.stream(to, timeout=10) as stream:
                assert (stream.answer.name, stream.answer.source) == (called.pod.name, source)
                assert stream.echoes(200_000, timeout=30)


def test_a_host_reaches_pods_on_other_nodes_from_its_access_address(mesh):
    for caller, called in itertools.permutations(mesh.workers, 2):
        for own, to in zip(caller.addresses, called.pod_addresses, strict=True):
            answer = caller.host.call(to, timeout=10)
            assert (answer.name, answer.source) == (called.pod.name, access_address(own))


def test_each_replica_reaches_every_kubelet_and_pod_from_an_address_of_its_own(mesh):
    seen = set()
    for replica, worker in itertools.product(mesh.replicas, mesh.workers):
        for to in worker.addresses + worker.pod_addresses:
            answer = replica.host.call(to, timeout=10)
            assert answer.name == (worker.name if to in worker.addresses else worker.pod.name)
            assert answer.address == to
            assert answer.source in replica.tunnel_addresses()
            seen.add(answer.source)
    assert len(seen) == 4


def test_two_nodes_behind_one_nat_address_are_both_peers(mesh):
    _, *at_home = mesh.workers
    for replica in mesh.replicas:
        endpoints = {replica.peers()[worker.key].endpoint for worker in at_home}
        assert len(endpoints) == 2
        assert {endpoint.partition(":")[0] for endpoint in endpoints} == {at_home[0].segment.outside}


def test_the_underlay_carries_nothing_outside_wireguard(mesh):
    with capture(mesh) as underlay:
        for worker in mesh.workers:
            for replica, to in itertools.product(mesh.replicas, worker.addresses + worker.pod_addresses):
                tell_secret(replica.host, to)
            for other, to in itertools.product(mesh.workers, worker.pod_addresses):
                tell_secret(other.pod, to)
    assert {packet.source for packet in underlay.packets if packet.is_wireguard} >= {
        machine.address for machine in mesh.replicas + mesh.workers
    }
    assert underlay.outside_wireguard() == []
    assert not underlay.shows(SECRET)

    # Hosts that dial each other's own addresses do not use the mesh, and the capture sees that.
    public, home_a, home_b = mesh.workers
    for caller, to in ((home_a, public.address), (home_a, home_b.addresses[1])):
        with capture(mesh) as underlay:
            tell_secret(caller.host, to)
        assert underlay.shows(SECRET)
        assert to in {packet.destination for packet in underlay.outside_wireguard()}


def test_nodes_cannot_open_connections_into_the_control_plane(mesh):
    worker = mesh.workers[0]
    for replica in mesh.replicas:
        for address in replica.tunnel_addresses():
            with Capture(replica.host) as arrivals:
                assert (worker.host.ask(address), worker.pod.ask(address)) == (None, None)
                eventually(lambda to=address: to in {packet.destination for packet in arrivals.packets})
            assert address not in {packet.source for packet in arrivals.packets}
            assert replica.host.ask(address, timeout=10) == replica.name


def test_stopping_one_node_affects_no_other(mesh):
    public, home_a, home_b = mesh.workers
    streams = [home_a.pod.stream(home_b.pod_address), mesh.replicas[0].host.stream(home_a.address)]
    public.agent.kill()
    public.set_cable("down")
    mesh.api.set_ready(public.name, False)
    try:
        assert mesh.replicas[0].host.ask(public.address) is None
        assert mesh.unreached(public) == []
        assert all(stream.echoes(100_000, timeout=30) for stream in streams)
    finally:
        public.set_cable("up")
        mesh.api.set_ready(public.name, True)
        public.start("--log-debug", "--resync-period", "3s").wait_ready()
        mesh.wait_connected()


def test_status_doctor_and_metrics_show_the_peers(mesh):
    replica, worker = mesh.replicas[1], mesh.workers[1]
    status = json.loads(replica.command("status", "-o", "json"))
    peers = {peer["name"]: peer for peer in status["peers"]}
    assert list(peers) == ["home-a", "home-b", "public"]
    assert set(peers["home-a"]["allowedIPs"]) == replica.allowed()[worker.key]
    assert peers["home-a"]["endpoint"] == f"{worker.address}:7838"
    assert peers["home-a"]["currentEndpoint"].startswith(worker.segment.outside + ":")
    assert all(peer["handshakeAgeSeconds"] is not None for peer in peers.values())
    assert all(node["programmed"] for node in status["nodes"])
    assert worker.command("status").count("s ago") == 4

    for machine, node in ((replica, "home-a"), (worker, "public")):
        steps = json.loads(machine.command("doctor", node, "-o", "json"))["steps"]
        (step,) = (step for step in steps if step["step"] == "peer")
        assert (step["state"], step["detail"].partition(";")[0]) == ("ok", "1 peer")

    for machine, count in ((replica, 3), (worker, 4)):
        scrape = machine.agent.metrics
        eventually(lambda get=scrape: get().value("kubeletdnat_peers", handshake="fresh"), 30, equals=count)
        assert scrape()["kubeletdnat_peer_handshake_age_seconds"] > 0


def test_no_private_key_is_in_a_log_a_command_line_or_the_cluster(mesh):
    machines = mesh.replicas + mesh.workers
    keys = [machine.wg("show", INTERFACE, "private-key") for machine in machines]
    keys += [worker.key_file.read_text() for worker in mesh.workers]
    texts = [process.output() for process in mesh.lab.processes()]
    texts += [task.command for machine in machines for task in machine.tasks()]
    assert all(machine.wg_writes() for machine in machines)
    texts += [call for machine in machines for call in machine.wg_calls()]
    texts += [json.dumps([mesh.api.list_nodes(), mesh.leases()]), machines[-1].agent.metrics().text]
    everything = "\n".join(texts)

    # Clamping changes both ends of a key.
    assert all(machine.key[2:40] in everything for machine in machines)
    assert not any(key[2:40] in everything for key in keys)


@pytest.mark.kubelet
def test_kubectl_reaches_a_real_kubelet_behind_nat(mesh, request):
    worker = mesh.add_worker("real", behind=mesh.segments[1], register=False)
    mesh.workers.remove(worker)
    worker.listeners.unlisten()
    worker.start("--pod-cidr", "10.244.99.0/24")
    kubelet = Kubelet(mesh.lab, worker.host, mesh.api, "real", worker.address, pod_cidr="10.244.99.0/24")

    @request.addfinalizer
    def leave():
        kubelet.process.kill()
        worker.agent.stop()
        worker.set_cable("down")
        mesh.api.delete_node("real")

    pod = kubelet.run_pod("hello")
    worker.agent.wait_ready()
    for replica in mesh.replicas:
        eventually(lambda host=replica.host: is_open(host, worker.address, 10250), PATIENCE)
        eventually(lambda host=replica.host: is_open(host, pod.address, 8080), PATIENCE)
    far = mesh.workers[0]
    eventually(lambda: is_open(far.pod, pod.address, 8080), PATIENCE)

    with capture(mesh) as underlay:
        assert pod.exec("echo", "over the mesh").stdout == "over the mesh\n"
        assert "tick 1\n" in pod.logs().stdout
        assert pod.fetch() == "hello\n"
    assert worker.address in {packet.source for packet in underlay.packets if packet.is_wireguard}
    assert underlay.outside_wireguard() == []


def is_open(host, address, port):
    try:
        host.dial(address, port, timeout=1).close()
    except OSError:
        return False
    return True
