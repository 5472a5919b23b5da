"""Members that leave, return or move, and commands that are refused."""

import pytest

from tests.integration.connects import is_reset
from tests.lab import consistently, eventually
from tests.lab.mesh import INTERFACE, KEY, PATIENCE, Mesh, made_up_key

REASSIGN = ("--on-clash", "reassign")


def test_a_reconcile_that_is_refused_leaves_no_key_lease_or_annotation(mesh, api):
    replica, worker = mesh.add_replica("replica"), mesh.add_worker("worker")
    api.add_node("far", "10.9.9.9", "203.0.113.7", annotations={KEY: made_up_key("far")})
    key_file = mesh.lab.directory / "key"

    for machine, flags, status, cause in [
        (replica, ["--route", "203.0.113.0/24"], 2, "would capture the endpoint of far"),
        (worker, ["--route", f"{api.address}/32"], 2, "would capture the API server"),
        (worker, ["--node-name", "nobody", "--timeout", "1s"], 1, "there is no Node named nobody"),
    ]:
        refusal = machine.host.kubeletdnat(
            "reconcile", *machine.flags, *flags, "--key-file", key_file, check=False
        )
        assert (refusal.returncode, cause in refusal.stderr) == (status, True), refusal.stderr
        assert (key_file.exists(), mesh.leases(), worker.annotations()) == (False, {}, {})
        assert (machine.host.netfilter(), INTERFACE in machine.host.ip("link show")) == ({}, False)


def test_a_restart_with_another_interface_removes_the_old_one_and_keeps_the_key(mesh):
    replica, worker = mesh.add_replica("replica"), mesh.add_worker("worker", behind=mesh.add_nat())
    mesh.start()
    stream = replica.host.stream(worker.pod_address, timeout=10)

    for machine in (replica, worker):
        key = machine.key
        machine.agent.kill()
        machine.extra_flags += ["--vpn-interface", "mesh1"]
        assert f"remove {INTERFACE}" in machine.command("plan")
        machine.command("reconcile")
        assert INTERFACE not in machine.host.ip("link show")
        assert [machine.wg("show", "mesh1", what) for what in ("public-key", "listen-port")] == [key, "7838"]
        mesh.wait_connected()
        assert stream.echoes(timeout=30)
    assert len(mesh.leases()) == 1


def test_a_node_behind_nat_that_is_registered_again_is_called_where_it_was(mesh, api):
    replica, public = mesh.add_replica("replica"), mesh.add_worker("public")
    home = mesh.add_worker("home", behind=mesh.add_nat())
    mesh.start()
    stream = replica.host.stream(home.address, timeout=10)

    api.delete_node("home")
    eventually(lambda: home.key not in replica.peers() | public.peers())
    assert replica.host.ask(home.pod_address, timeout=2) is None
    home.register()
    # Only the side that forgot the session can start a new one: the node would wait for two minutes.
    for caller in (replica.host, public.pod):
        eventually(lambda host=caller: host.ask(home.pod_address), 10, equals="home-pod")
    assert mesh.unreached() == []
    assert stream.echoes(timeout=30)


def test_of_two_nodes_with_one_internal_address_neither_answers_for_the_other(mesh, api):
    replica = mesh.add_replica("replica")
    elder, younger = (mesh.add_worker(name, mesh.add_nat(), register=False) for name in ("elder", "younger"))
    for worker in mesh.workers:
        worker.host.ip("address add 192.168.1.10/32 dev eth0")
        worker.register(internal="192.168.1.10", external=worker.segment.outside)
    for agent in [machine.start() for machine in (replica, elder, younger)]:
        agent.wait_ready()

    def answers():
        return [replica.host.ask(worker.segment.outside) for worker in mesh.workers]

    eventually(lambda: replica.host.ask(younger.pod_address), PATIENCE, equals="younger-pod")
    eventually(lambda: answers()[0], PATIENCE, equals="elder")
    assert answers() == ["elder", None]
    assert "elder" in replica.agent.logs(node="younger", reason="prefix-taken")[-1]["detail"]
    assert replica.host.kubeletdnat("doctor", "younger", *replica.flags, check=False).returncode == 1

    api.set_ready("elder", False)
    eventually(answers, equals=[None, "younger"])


@pytest.mark.parametrize("family", [4, 6])
def test_a_reassigned_node_that_moves_has_its_streams_reset_and_no_others(lab, api, family):
    mesh = Mesh(lab, api, families=(family,))
    rival = {4: "10.9.100.12", 6: "2001:db8:9::12"}[family]  # has the low bits of the mover's address
    api.add_node("ahead", rival)
    replica, mover, other = mesh.add_replica("replica"), mesh.add_worker("mover"), mesh.add_worker("other")
    mesh.start(*REASSIGN)
    unmoved = [replica.host.stream(to, timeout=10) for to in (mover.pod_address, other.address)]

    def moves(change):
        streams = [
            replica.host.stream(mover.address, timeout=10),
            mover.host.stream(other.pod_address, timeout=10),
        ]
        change()
        assert [is_reset(stream) for stream in streams] == [True, True]
        mesh.wait_connected()
        eventually(lambda: mover.host.ask(other.pod_address), equals="other-pod")
        assert all(stream.echoes(timeout=30) for stream in unmoved)

    def while_the_replica_is_down():
        replica.agent.kill()
        api.set_addresses("ahead", rival)
        replica.start(*REASSIGN).wait_ready()

    moves(lambda: api.set_addresses("ahead"))
    moves(while_the_replica_is_down)


def test_over_a_vpn_the_streams_of_a_reassigned_node_stay_when_it_moves(topology, api, flags):
    pod = topology.control_plane
    topology.add_node("ahead", internal="10.0.1.5")
    topology.add_node("mover", internal="10.1.1.5")
    topology.start_both(*flags, *REASSIGN)

    streams = []
    for addresses, holder in (((), "mover"), ("10.0.1.5", "ahead")):
        eventually(lambda: pod.ask("10.1.1.5"), equals="mover")
        streams.append(pod.stream("10.1.1.5", timeout=10))
        api.set_addresses("ahead", addresses)
        eventually(lambda: pod.ask("10.254.1.5"), equals=holder)
        consistently(lambda: all(stream.echoes() for stream in streams), 0.3)


def test_a_replica_that_stops_gives_up_its_lease_unless_it_has_a_key_file(mesh):
    passing, lasting = mesh.add_replica("passing"), mesh.add_replica("lasting")
    lasting.extra_flags += ["--key-file", mesh.lab.directory / "key"]
    worker = mesh.add_worker("worker", behind=mesh.add_nat())
    mesh.start()
    stream = passing.host.stream(worker.address, timeout=10)

    assert [one.agent.stop() for one in (passing, lasting)] == [0, 0]
    assert set(mesh.leases()) == {lasting.key}
    eventually(lambda: set(worker.peers()), equals={lasting.key})
    assert mesh.unreached(passing) == []

    # Only its container restarted, so the link still has the key, which picks the same address.
    passing.start().wait_ready()
    assert stream.echoes(timeout=30)


def test_a_replica_stops_in_time_while_the_api_server_is_silent(mesh, api):
    replica = mesh.add_replica("replica")
    replica.start().wait_ready()
    replica.filter("output", f"ip daddr {api.address} drop")
    assert replica.agent.stop(timeout=8) == 0
    assert replica.agent.logs(msg="our Lease is left to expire")
