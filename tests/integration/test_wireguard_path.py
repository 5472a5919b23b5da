"""What a WireGuard tunnel must survive: a narrow path, a new pod, and the restart of its container."""

import pytest

from tests.integration.connects import begin_connect, is_reset, who_answers
from tests.lab import BACKENDS, LAYOUTS, eventually
from tests.lab.capture import Capture
from tests.lab.gateways import Gateways
from tests.lab.mesh import INTERFACE, KEY, PATIENCE, Mesh, made_up_key
from tests.lab.release import OLD


def narrow(machine):
    """As behind a hop of 1280 bytes that says nothing, and lets no fragment through."""
    machine.host.ip("link set dev eth0 gso_max_segs 1")  # or many packets would cross the veth as one
    machine.host.nft(
        "table inet lab_narrow { chain arriving { type filter hook prerouting priority -500; "
        'iifname "eth0" meta l4proto udp meta length > 1280 drop; '
        'iifname "eth0" ip frag-off & 0x3fff != 0 drop; '
        'iifname "eth0" exthdr frag exists drop; }; }\n'
    )


def stalled(paths):
    """Those on which 200 kB do not go there and back."""

    def carries(host, address):
        with host.stream(address, timeout=10) as stream:
            return stream.echoes(200_000)

    return [f"{host.name} -> {address}" for host, address, *_ in paths if not carries(host, address)]


def test_large_transfers_cross_a_narrow_path_if_either_end_is_new(lab, api):
    world = Gateways.of(lab, api, (4, 6), replicas=1, gateways=1)
    (replica,), (gateway,) = world.replicas, world.gateways
    for machine in (replica, gateway):
        narrow(machine)
    replica.extra_flags += ["--path-mtu", 0]  # as the release does
    world.start()
    assert stalled(world.paths(replica)) == []

    replica.agent.kill()
    gateway.agent.kill()
    replica.extra_flags[-2:], gateway.host.version = [], OLD
    world.start()
    assert stalled(world.paths(replica)) == []


def test_large_transfers_cross_a_narrow_mesh_on_every_backend(lab, api):
    mesh = Mesh(lab, api, families=(4, 6))
    one, other = mesh.add_worker("one"), mesh.add_worker("other")
    for backend in BACKENDS:
        mesh.add_replica(f"replica-{backend}").extra_flags += ["--backend", backend]
    for machine in (one, other, *mesh.replicas):
        narrow(machine)
    mesh.start()
    paths = [(replica.host, address) for replica in mesh.replicas for address in one.addresses]
    assert stalled(paths + [(one.pod, address) for address in other.pod_addresses]) == []


def test_the_link_takes_its_mtu_from_a_default_route_that_has_one(mesh):
    replica = mesh.add_replica("replica")
    replica.start().wait_ready()
    replica.host.ip(f"route change default via {mesh.internet.addresses(1)[0]} mtu 1300")
    eventually(lambda: " mtu 1220 " in replica.host.ip(f"link show {INTERFACE}"))


def test_a_replica_s_first_connects_wait_and_its_streams_end_with_its_key(lab, api):
    world = Gateways.of(lab, api, (4, 6), replicas=1, gateways=1)
    (replica,), (worker,) = world.replicas, world.workers
    paths = world.paths(replica)
    remote = worker.pod_addresses + world.services(worker)
    with Capture(world.seed.switch.host) as capture:
        replica.command("prepare")
        waiting = [begin_connect(replica.host, address) for address in remote]
        world.start()
        assert {who_answers(each, PATIENCE) for each in waiting} == {worker.pod.name}

        streams = [host.stream(address, timeout=5) for host, address, _ in paths]
        key = replica.key
        replica.agent.kill()
        replica.signal_helper("KILL")  # as when the container ends
        for stream in streams[::2]:
            stream.socket.send(b"a Secret under review")
        replica.start().wait_ready()
        assert replica.key != key
        assert [is_reset(stream) for stream in streams] == [True] * len(paths)
        for stream in streams:
            stream.close()
        world.wait_connected()
    dialled = {address for _, address, _ in paths}
    assert [packet for packet in capture.packets if packet.destination in dialled] == []


@pytest.mark.parametrize("backend", LAYOUTS)
def test_a_route_that_gives_way_to_a_peer_does_not_lead_to_the_seed(mesh, api, backend):
    replica, routed = mesh.add_replica("replica"), ["203.0.113.9", "2001:db8:9::9"]
    seed = mesh.internet.switch.host
    seed.ip("\n".join(f"address add {address} dev lo" for address in routed))
    mesh.lab.listeners(seed, "seed")
    assert [replica.host.ask(address, timeout=10) for address in routed] == ["seed", "seed"]

    api.add_node("far", "10.9.9.9", "203.0.113.7", annotations={KEY: made_up_key("far")})
    api.add_node("far6", "2001:db8:9::7", annotations={KEY: made_up_key("far6")})
    replica.start("--route", "203.0.113.0/24,2001:db8:9::/64", "--backend", backend).wait_ready()
    for address in routed:
        with pytest.raises(ConnectionRefusedError):
            replica.host.dial(address, 10250, 5)
