"""The egress socket over WireGuard: with gateways, in the mesh, and with the release at the far end."""

import json

from tests.lab import KUBELET_PORT, eventually, release
from tests.lab.gateways import Gateways
from tests.lab.mesh import PATIENCE


def test_with_no_network_named_a_dial_outlives_a_failover_and_a_stream_a_rollout(lab, api, streams):
    world = Gateways.of(lab, api)
    world.names_networks = False
    (replica,), (worker,) = world.replicas, world.workers
    egress = replica.use_socket()
    world.start("--probe-period=1m")
    assert replica.host.ask(worker.address) is None
    eventually(lambda: replica.agent.metrics()["kubeletdnat_nodes_reachable"], 30, equals=1)

    # A node that joins with a public address, which ends as the first's does.
    far = world.add_worker("far", register=False)
    public = "203.0." + worker.address.split(".", 2)[2]
    far.host.ip(f"address add {public} dev lo")
    world.router.ip(f"route add {public} via {far.address}")
    far.register(internal=[], external=public)
    eventually(lambda: egress.ask(public), PATIENCE, equals="far")
    assert egress.ask(worker.address, timeout=5) == "worker"

    victim = world.in_use_by(replica)
    victim.set_cable("down")
    assert egress.ask(worker.pod_address, timeout=10) == "worker-pod"
    assert replica.agent.metrics()["kubeletdnat_egress_retries_total"] >= 1
    victim.set_cable("up")
    world.wait_connected()

    old = world.in_use_by(replica)
    with egress.stream(worker.address, timeout=5) as stream:
        old.agent.process.signal(15)
        eventually(lambda: world.carrier(replica) is victim, PATIENCE)
        assert (stream.echoes(), old.agent.process.running) == (True, True)
    assert old.agent.process.wait(PATIENCE) == 0


def test_a_node_with_only_a_hostname_is_found_by_the_gateways_dns(lab, api):
    world = Gateways.of(lab, api, gateways=1)
    world.names_networks = False
    (replica,), (gateway,) = world.replicas, world.gateways
    egress = replica.use_socket()
    named = world.add_worker("named", register=False)
    named.register(internal=[])
    api.add_node("liar")
    gateway.host.sh(
        f"printf '{named.address} named\\n169.254.7.7 liar\\n' > hosts; mount -n --bind hosts /etc/hosts"
    )
    world.start()

    assert egress.ask("named", timeout=10) == "named"
    assert egress.refusal("liar", KUBELET_PORT).startswith("403 ")
    assert "Broken at socket: liar is not reached by its name" in replica.command("doctor", check=False)
    api.delete_node("liar")
    report = json.loads(replica.command("doctor", "--output=json"))
    assert report["ok"]
    assert "2 of 2 nodes programmed" in replica.command("status")


def test_in_dual_stack_it_works_with_the_released_gateway(lab, api):
    world = Gateways.of(lab, api, (4, 6), gateways=1)
    world.gateways[0].host.version = release.OLD
    (replica,) = world.replicas
    replica.use_socket()
    world.start()
    assert len(world.paths(replica)) == 6
    assert world.unreached() == []


def test_in_the_mesh_it_leads_to_each_kubelet_and_pod_and_not_into_the_pod_itself(mesh):
    workers = [mesh.add_worker(name) for name in ("one", "two")]
    replica = mesh.add_replica("replica")
    egress = replica.use_socket()
    mesh.start()
    assert [egress.ask(each.name, timeout=5) for each in workers] == ["one", "two"]
    assert replica.host.ask(workers[0].address) == "one"  # the lab's internet, and no rule of ours
    for own in (*replica.tunnel_addresses(), replica.address, "127.0.0.1"):
        assert egress.refusal(own, KUBELET_PORT).startswith("403 "), own
    assert json.loads(replica.command("doctor", "--output=json"))["ok"]
