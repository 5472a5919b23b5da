"""What the commands say at both ends of WireGuard gateways, and in a mesh behind a balancer."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integration.patient import Diagnosis
from tests.lab import Lab, eventually
from tests.lab.gateways import Gateways
from tests.lab.mesh import LEASES, PATIENCE

REPAIR, IN_USE = "kubeletdnat reconcile", "kubeletdnat.io/gateway-in-use"


def doctor(machine, *more):
    return Diagnosis(machine.host.kubeletdnat("doctor", *machine.flags, *more, "-o", "json", check=False))


def doctors(*machines):
    with ThreadPoolExecutor(len(machines)) as threads:
        return list(threads.map(doctor, machines))


def document(machine, command="status"):
    return json.loads(machine.command(command, "--format" if command == "render" else "-o", "json"))


def reported(world, replica):
    return world.leases()[replica.known_key]["metadata"]["annotations"].get(IN_USE)


class TestOneLife:
    """Each test goes on from where the one before it left the world."""

    @pytest.fixture(scope="class")
    @classmethod
    def world(cls, shared_api):
        shared_api.reset()
        with Lab() as lab:
            world = Gateways.of(lab, shared_api, (4, 6), replicas=2)
            world.gateways[1].extra_flags += ["--backend", "iptables-nft"]
            world.start("--probe-period", "1s")
            for replica in world.replicas:
                eventually(lambda one=replica: reported(world, one))
            yield world

    def test_all_is_well_at_each_end(self, world):
        replica, (worker,) = world.replicas[0], world.workers
        gateway = world.in_use_by(replica)
        near, *far = (found.finds_nothing() for found in doctors(replica, *world.gateways))
        assert ") is in use and answers in " in near.steps["gateways"]["detail"].split(";")[0]
        assert near.steps["gateways"]["detail"].startswith(gateway.name)
        assert all("found 2 replicas" in each.steps["replicas"]["detail"] for each in far)
        for machine in (replica, gateway):
            doctor(machine, f"[{world.services(worker)[1]}]:10250").finds_nothing()
            assert document(machine, "plan")["changed"] is False
            eventually(lambda one=machine: one.agent.metrics()["kubeletdnat_nodes_reachable"], equals=1)

        near, far = document(replica), document(gateway)
        for status in (near, far):
            assert all(each["programmed"] for each in status["nodes"] + status["remoteNetworks"])
        assert {each["holder"]: (each["state"], each["inUse"]) for each in near["gateways"]} == {
            each.name: ("answering", each is gateway) for each in world.gateways
        }
        assert all(0 < each["roundTripSeconds"] < 1 for each in near["gateways"])
        assert (near["failovers"], near["whyUnreached"], near["peers"][0]["endpoint"]) == (0, None, None)
        assert {each["holder"]: (each["found"], each["usesThisGateway"]) for each in far["replicas"]} == {
            each.name: (True, world.in_use_by(each) is gateway) for each in world.replicas
        }
        assert {each["currentEndpoint"] for each in far["peers"]} == {world.balancer.endpoint}
        assert "198.19.0.0/16" in document(replica, "render")["routes"]
        assert replica.command("reconcile").endswith("nothing to change\n")
        assert reported(world, replica) == gateway.known_key

    def test_a_rollout_is_no_fault_and_affinity_is_named_at_both_ends(self, world):
        kept, old = world.replicas
        world.remove(old)
        new = world.add_replica()
        world.balancer.serve([kept.address], affinity=True)
        new.start().process.wait_for_output("not ready yet")
        assert new.host.ask(world.workers[0].address) is None
        near, far = doctors(new, world.gateways[0])
        near.blames("gateways", "no gateway has found this replica", "sessionAffinity: None")
        far.blames("replicas", f"has not found {new.name} (", "sessionAffinity: None")
        assert "more)" not in far.steps["replicas"]["detail"]
        text = new.command("status")
        assert "No gateway reaches this replica: gateways have found other replicas" in text
        assert "127.0.0.1" not in text

        world.balancer.serve([kept.address, new.address])
        world.wait_connected()
        assert old.name in doctor(world.gateways[0]).finds_nothing().steps["replicas"]["detail"]
        rows = [line.split()[1:3] for line in world.gateways[0].command("status").splitlines()]
        assert [old.name, "no"] in rows
        assert [new.name, "yes"] in rows

    def test_lost_flows_are_named(self, world):
        on_nftables, on_iptables = world.gateways
        with on_nftables.agent.paused(), on_iptables.agent.paused():
            on_nftables.host.nft("flush chain inet kubeletdnat flows\n")
            on_iptables.host.sh("iptables-nft -t nat -F OUTPUT")
            for found in doctors(*world.gateways):
                found.blames("flows", "no new flow reaches a replica", REPAIR)

    def test_a_silent_standby_is_a_warning_and_silence_of_all_is_broken(self, world):
        replica = world.replicas[0]
        lost = world.in_use_by(replica)
        (survivor,) = set(world.gateways) - {lost}
        lost.set_cable("down")
        eventually(lambda: reported(world, replica), equals=survivor.known_key)
        doctor(replica).warns("gateways", "stands by and is silent; 1 failover")
        rows = [line.split()[1:4] for line in replica.command("status").splitlines()]
        assert [lost.name, "silent", "no"] in rows
        assert [survivor.name, "answering", "yes"] in rows

        survivor.set_cable("down")
        found = doctor(replica).blames(
            "gateways", "any more; the likely cause: the gateways are down", "Check"
        )
        assert survivor.name in found.steps["connect"]["remedy"]


def test_gateways_beside_agents_with_a_cluster_cidr_and_a_route(lab, api):
    world = Gateways.of(lab, api, (4, 6), replicas=2, gateways=0, remote=False)
    (plain,), (replica, _) = world.workers, world.replicas
    meshed, gateway, bare = world.add_worker("meshed"), world.add_gateway(), lab.host("bare")
    world.cluster.plug(bare, 99)
    lab.listeners(bare, "bare")
    address, routed = world.cluster.addresses(99)
    api.add_node("bare", address)  # with no pod CIDR
    for machine in (replica, gateway):
        machine.extra_flags += ["--route", f"{routed}/128"]

    # A gateway that cannot forward must not announce itself.
    gateway.host.run("mount", "-n", "--bind", "-o", "ro", "/proc/sys", "/proc/sys")
    assert gateway.host.kubeletdnat("reconcile", *gateway.flags, check=False).returncode == 1
    assert world.gateway_leases() == {}
    gateway.host.run("umount", "-n", "/proc/sys")
    assert "forwarding" in gateway.command("reconcile")
    assert list(world.gateway_leases()) == [gateway.key]

    meshed.start().wait_ready()
    world.start()
    assert replica.host.ask(routed) == "bare"
    for found in doctors(replica, gateway):
        found.finds_nothing()
    assert doctor(replica, f"[{routed}]:10250").document["ok"]
    doctor(replica, f"{plain.pod_address}:10250").finds_nothing()
    assert [each["whyNot"] for each in document(replica)["nodes"]] == [None] * 3

    gateway.filter("forward", f"ip daddr {plain.pod_cidrs[0]} drop")
    assert replica.host.ask(plain.pod_address) is None
    doctor(gateway).blames("foreign-rules", "a pod's address, from a replica", "Delete")


@pytest.mark.parametrize("backend", ["nftables", "iptables-nft"])
def test_an_agent_behind_a_balancer(lab, api, backend):
    world = Gateways.of(lab, api, replicas=2, gateways=0, remote=False)
    (worker,), (first, second) = world.workers, world.replicas
    world.flags = super(Gateways, world).flags  # a plain mesh
    world.balancer.serve([first.address], affinity=True)
    worker.extra_flags += ["--backend", backend]
    for machine in (first, second, worker):
        machine.start().wait_ready()
    eventually(lambda: first.host.ask(worker.address), PATIENCE, equals=worker.name)
    near, far = doctors(second, worker)
    near.blames("peer", "no handshake with worker", "sessionAffinity: None")
    far.warns("peer", "client-address affinity")
    assert world.balancer.endpoint in far.steps["flows"]["detail"]

    # The agent keeps its flows for the last replica.
    name = world.leases()[second.key]["metadata"]["name"]
    world.remove(second)
    api.request("DELETE", f"{LEASES}/{name}")
    eventually(lambda: len(worker.peers()), equals=1)
    assert "flows" in worker.host.netfilter()[backend]
    doctor(worker).finds_nothing()
    assert document(worker)["nodes"][0]["whyNot"] is None
