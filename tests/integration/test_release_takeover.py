"""What one version stored, the other takes over: from the release to the checkout, and back."""

import json
import re

from tests.integration.files import from_file
from tests.lab import ACCESS_V6, BACKENDS, KUBELET_PORT, eventually, node
from tests.lab.callers import Callers
from tests.lab.gateways import Gateways
from tests.lab.mesh import KEY_FILE, LEASES, Mesh
from tests.lab.release import NEW, OLD

# Less than TCP waits before it repeats a SYN, so that even one dropped packet shows.
NO_RETRY = 0.9
EXTRA_PORT = 9100
SPLIT_AND_REASSIGNED = ["--max-chain-rules", 4, "--on-clash", "reassign"]
# The labels and annotations of a Lease in formats 1 and 2.
LEASE_FORMAT = {
    f"kubeletdnat.io/{name}"
    for name in ("member", "gateway", "public-key", "addresses", "endpoint", "listen-port")
}
REMOTE = {"10.96.0.0/12": "10.100.0.20", "fd00:96::/108": "fd00:96::20"}  # each with a Service


def planned_translations(host, flags):
    return json.loads(host.kubeletdnat("plan", *flags, "-o", "json").stdout)["translations"]


def kernel(host):
    routes = host.ip("route show table all proto 107")
    return host.netfilter(), sorted(routes.splitlines())


def addresses_of(subnet, number):
    return [f"10.{subnet}.1.{number}", f"2001:db8:{subnet}::{number}"]


def clashing_fleet():
    """Each `b` clashes with an `a`, in both families."""
    return {
        f"{name}-{n}": addresses_of(subnet, n) for name, subnet in (("a", 1), ("b", 2)) for n in range(1, 5)
    }


def test_each_end_of_a_tunnel_goes_up_and_back_and_loses_no_connection(topology, api, dual, backend):
    pod, gateway, fleet = topology.control_plane, topology.gateway, clashing_fleet()
    for name, addresses in fleet.items():
        topology.add_node(name, addresses)
    topology.add_node("public", "10.1.1.50", external="192.0.2.50")
    topology.listeners.register("service", *REMOTE.values())
    topology.listeners.listen(EXTRA_PORT)
    topology.let_through("10.244.0.0/16")
    paths = [(pod, address, KUBELET_PORT) for addresses in fleet.values() for address in addresses]
    paths += [
        (pod, "192.0.2.50", KUBELET_PORT),
        (pod, "192.0.2.50", EXTRA_PORT),
        (pod, "10.244.0.5", EXTRA_PORT),
        *((pod, service, EXTRA_PORT) for service in REMOTE.values()),
    ]

    common = [*dual, *SPLIT_AND_REASSIGNED, "--backend", backend, "--extra-port", EXTRA_PORT]
    common += ["--route", "10.244.0.0/16", "--remote-network", ",".join(REMOTE)]
    flags = {pod: common, gateway: [*common, "--role", "gateway"]}
    pod.version = gateway.version = OLD
    running = {host: host.sidecar(*flags[host]) for host in flags}
    for sidecar in running.values():
        sidecar.wait_ready()
    released = {host: kernel(host) for host in flags}
    for rules, _ in released.values():
        assert list(rules) == [backend]
        is_split = bool(re.search(r"KDNAT-\w+-0a\w+-\d+", rules[backend]))
        assert is_split == (backend != "nftables")

    def answers(addresses):
        return [pod.ask(address) for address in addresses]

    with Callers(paths, NO_RETRY) as callers:
        for name, addresses in fleet.items():
            assert answers(addresses) == [name, name]
        assert [pod.ask(service, EXTRA_PORT) for service in REMOTE.values()] == ["service"] * 2
        # On the way, each version meets the other at either end.
        for number, (host, version) in enumerate(
            [(pod, NEW), (gateway, NEW), (pod, OLD), (gateway, OLD)], 60
        ):
            leaving, coming = addresses_of(3, number), addresses_of(3, number + 10)
            topology.add_node("leaving", leaving)
            eventually(lambda: answers(leaving), equals=["leaving"] * 2)  # noqa: B023
            assert running[host].stop() == 0

            host.version = version
            assert planned_translations(host, flags[host]) == []
            api.delete_node("leaving")
            running[host] = host.sidecar(*flags[host]).wait_ready()
            assert "10.3.1." not in host.netfilter()[backend]

            topology.add_node("coming", coming)
            eventually(lambda: answers(coming), equals=["coming"] * 2)  # noqa: B023
            api.delete_node("coming")
            eventually(lambda: answers(leaving + coming), equals=[None] * 4)  # noqa: B023
            assert callers.losses() == [], f"{host.name} went to the {version}"
    eventually(lambda: {host: kernel(host) for host in flags}, equals=released)
    assert topology.leaked() == 0


def test_cleanup_removes_all_that_the_release_wrote(topology, backend):
    nodes = [node(f"node-{number}", addresses_of(1, number)) for number in range(1, 9)]
    for host, role in ((topology.control_plane, "control-plane"), (topology.gateway, "gateway")):
        flags = [*from_file(host, *nodes), "--node-access-network", ACCESS_V6, *SPLIT_AND_REASSIGNED]
        flags += ["--remote-network", ",".join(REMOTE)]
        host.version = OLD
        host.kubeletdnat("reconcile", *flags, "--role", role, "--backend", backend)
        assert list(host.netfilter()) == [backend]
        host.version = NEW
        host.kubeletdnat("cleanup")
        assert kernel(host) == ({}, []), role


def stored(mesh, *gateways):
    """All by which the members know each other, as a set of facts. A renewal changes none of it."""
    facts = set()
    for machine in (*mesh.workers, *mesh.replicas, *gateways):
        if (file := machine.host.file(KEY_FILE)).exists():
            facts.add(("key file", machine.name, file.read_bytes(), file.stat().st_mode))
        if hasattr(machine, "agent"):
            facts.add(("interface", machine.name, machine.key, *machine.tunnel_addresses()))
    for worker in mesh.workers:
        facts |= {("annotation", worker.name, *note) for note in worker.annotations().items()}
    for lease in mesh.api.request("GET", f"{LEASES}?labelSelector=!apiserver.kubernetes.io/identity")[
        "items"
    ]:
        own = lease["metadata"]
        notes = (own["labels"] | own["annotations"]).items()
        facts |= {("lease", own["name"], own["uid"], *note) for note in notes if note[0] in LEASE_FORMAT}
    return facts


def holders(facts, kind):
    return len({fact[1] for fact in facts if fact[0] == kind})


def paths_of(mesh):
    paths = []
    for worker in mesh.workers:
        neighbours = [
            host for other in mesh.workers if other is not worker for host in (other.host, other.pod)
        ]
        paths += [(host, to) for host in neighbours for to in worker.pod_addresses]
        paths += [(one.host, to) for one in mesh.replicas for to in worker.addresses + worker.pod_addresses]
    return [(*path, KUBELET_PORT) for path in paths]


def test_a_mesh_goes_up_and_back_member_by_member_and_loses_no_connection(lab, api):
    mesh = Mesh(lab, api, families=(4, 6))
    for backend in BACKENDS:
        for machine in (mesh.add_worker(f"node-{backend}"), mesh.add_replica(f"replica-{backend}")):
            machine.extra_flags += ["--backend", backend, *SPLIT_AND_REASSIGNED]
            machine.host.version = OLD
    mesh.replicas[0].extra_flags += ["--key-file", KEY_FILE]
    mesh.start()
    released = stored(mesh)
    assert [holders(released, kind) for kind in ("key file", "interface", "annotation", "lease")] == [
        4,
        6,
        3,
        3,
    ]

    def renewed(replica):
        return mesh.leases()[replica.key]["spec"]["renewTime"]

    with Callers(paths_of(mesh), timeout=10) as callers:
        for version in (NEW, OLD):
            for pair in zip(mesh.workers, mesh.replicas, strict=True):
                for machine in pair:
                    if machine in mesh.replicas[1:]:
                        machine.agent.kill()  # with no key file, a clean stop would leave the mesh
                    else:
                        assert machine.agent.stop() == 0
                    machine.host.version = version
                replica = pair[1]
                before = renewed(replica)
                for agent in [machine.start() for machine in pair]:
                    agent.wait_ready()
                eventually(lambda: renewed(replica) > before)  # noqa: B023
                assert callers.losses() == [], f"{pair[0].name} and {replica.name} went to the {version}"
                assert stored(mesh) == released
            for machine in [*mesh.workers, *mesh.replicas]:
                assert not machine.agent.logs(level="error")
                assert len(machine.host.netfilter()) == 1
                assert machine.agent.metrics()["kubeletdnat_failures_total"] == 0


def test_members_of_the_release_join_a_mesh_of_the_checkout_and_read_its_key_file(lab, api):
    mesh = Mesh(lab, api, families=(4, 6))
    for version in (NEW, OLD):
        for machine in (mesh.add_worker(f"node-{version}"), mesh.add_replica(f"replica-{version}")):
            machine.host.version = version
            machine.start()
        mesh.wait_connected()

    # With the interface gone, as after a reboot, the key can come only from the file.
    worker, before = mesh.workers[0], stored(mesh)
    worker.agent.stop()
    worker.host.version = OLD
    worker.command("cleanup")
    eventually(worker.helpers, equals=[])
    assert kernel(worker.host) == ({}, [])
    worker.start().wait_ready()
    mesh.wait_connected()
    assert stored(mesh) == before


def test_either_version_of_a_replica_uses_either_version_of_a_gateway_and_takes_the_others_place(lab, api):
    world = Gateways.of(lab, api, (4, 6), replicas=2, gateways=1)
    (old_gateway,) = world.gateways
    old_gateway.host.version = OLD
    for replica, version in zip(world.replicas, (OLD, NEW), strict=True):
        replica.host.version = version
    world.start()

    # Each time the gateway must find both replicas behind the balancer. Two rollouts end on lane 0.
    gateway = old_gateway
    for _ in range(2):
        old, gateway = gateway, world.add_gateway()
        gateway.host.version = NEW
        gateway.start().wait_ready()
        world.wait_connected()
        assert old.agent.stop() == 0
        world.remove(old)
        world.wait_connected()
        assert [world.in_use_by(replica) for replica in world.replicas] == [gateway] * 2

    # In one pod, the other version finds the key, the flows, the rules and the Lease.
    before = stored(world, gateway)
    assert holders(before, "lease") == 3
    paths = [(host, to, KUBELET_PORT) for replica in world.replicas for host, to, _ in world.paths(replica)]
    with Callers(paths, timeout=10) as callers:
        for machines in ([gateway], world.replicas, [gateway]):
            for machine in machines:
                machine.agent.kill()  # a clean stop would leave
                machine.host.version = OLD if machine.host.version == NEW else NEW
            for agent in [machine.start() for machine in machines]:
                agent.wait_ready()
            world.wait_connected()
            assert callers.losses() == [], f"{machine.name} went to the {machine.host.version}"
            assert stored(world, gateway) == before


def test_the_release_takes_over_either_end_while_lane_1_is_open(lab, api):
    """It knows no lane 1, so the streams there are lost. All else heals."""
    world = Gateways.of(lab, api, gateways=1)
    world.start()
    (replica,) = world.replicas
    for is_replica in (False, True):
        gateway = world.replace(world.gateways[0])
        assert ": 244.254." in replica.host.netfilter()["nftables"]
        machine = replica if is_replica else gateway
        machine.agent.kill()
        machine.host.version = OLD
        machine.start().wait_ready()
        world.wait_connected()
        assert ": 244.254." not in replica.host.netfilter()["nftables"]
