"""Nothing that a tenant's cluster does to our writes locks the tunnel out."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.lab import consistently, eventually
from tests.lab.callers import Callers
from tests.lab.gateways import PORT, Gateways
from tests.lab.handshake import call_from_the_future
from tests.lab.mesh import BOARDS, KEY, LEASES, PATIENCE, RIGHTS, Mesh, made_up_key
from tests.lab.rbac import READ_NODES
from tests.lab.webhooks import ADMISSION, MUTATING, NAME, CatchAll, WebhookServer

TTL = 3
BRIEF = ("--member-ttl", f"{TTL}s")


def everyone(world):
    return world.replicas + world.gateways


def callers(world):
    paths = [(host, to, 10250) for replica in world.replicas for host, to, _ in world.paths(replica)]
    return Callers(paths, timeout=5)


def leased(world):
    return world.leases().keys() | world.gateway_leases().keys()


def posted(api):
    boards = api.request("GET", f"{ADMISSION}/validatingadmissionpolicies")["items"]
    return {each["metadata"]["name"]: len(each["metadata"].get("annotations", {})) for each in boards}


def may_only_read(api, role):
    reads = ({**rule, "verbs": ["list", "watch"]} for rule in RIGHTS[role])
    api.grant(f"mesh-{role}", [*READ_NODES, *reads])


def grant_rights(world):
    """Before a webhook would refuse that."""
    for machine in everyone(world):
        world.kubeconfig(machine.role)


@pytest.mark.parametrize("policy", ["Fail", "Ignore"])
def test_both_ends_join_beside_webhooks_that_never_answer(lab, api, policy):
    world = Gateways.of(lab, api, gateways=1)
    (replica,) = world.replicas
    grant_rights(world)
    with api.host.socket() as mute:
        mute.bind(("127.0.0.1", 0))
        mute.listen(100)
        port = mute.getsockname()[1] if policy == "Ignore" else 9
        with CatchAll(api, f"https://127.0.0.1:{port}", policy):
            for machine in everyone(world):
                machine.start()
            eventually(lambda: replica.host.ask(world.workers[0].address), 15, equals="worker")
            world.wait_connected()
            assert posted(api) == dict.fromkeys(BOARDS.values(), 1)
            refusals = replica.agent.logs(msg="our Lease cannot be written; the board stands in")
            assert (NAME if policy == "Fail" else "slow") in refusals[0]["error"]
            assert "No changes" in replica.command("plan")
            stream = replica.host.stream(world.workers[0].address)

    with stream:
        eventually(lambda: posted(api), PATIENCE, equals=dict.fromkeys(BOARDS.values(), 0))
        assert leased(world) == {each.key for each in everyone(world)}
        assert stream.echoes()


def test_a_gateway_is_replaced_and_the_dead_are_cleared_away_while_leases_are_denied(lab, api):
    world = Gateways.of(lab, api, gateways=1)
    (replica,), (old,) = world.replicas, world.gateways
    grant_rights(world)
    with closing(WebhookServer(api, api.host, ["127.0.0.1"])) as webhook:
        # The code of a name that is taken.
        webhook.allows, webhook.code = lambda request: False, 409
        with CatchAll(api, "https://127.0.0.1:8443", resources=["leases"]):
            world.start(*BRIEF)
            doomed, new = world.add_gateway(), world.add_gateway()
            for agent in [each.start(*BRIEF) for each in (doomed, new)]:
                agent.wait_ready()
            assert "grant a role" not in new.agent.process.output()
            world.remove(doomed)
            assert old.agent.stop(30) == 0
            assert not old.agent.logs(msg="leaving while replicas still use us")
            eventually(lambda: set(replica.peers()), PATIENCE, equals={new.key})
            eventually(lambda: posted(api), equals=dict.fromkeys(BOARDS.values(), 1))
            assert world.unreached() == []


def test_a_gateway_withdraws_though_the_api_server_is_away_as_its_drain_ends(lab, api):
    world = Gateways.of(lab, api, gateways=1)
    (gateway,) = world.gateways
    world.start()
    eventually(lambda: "gateway-in-use" in str(world.leases()))
    with ThreadPoolExecutor() as threads:
        stopping = threads.submit(gateway.agent.stop, 30)
        gateway.agent.process.wait_for_output("leaving; forwarding")
        gateway.filter("output", f"ip daddr {api.address} meta l4proto tcp reject with tcp reset")
        gateway.agent.process.wait_for_output("leaving while replicas still use us")
        time.sleep(0.5)
        gateway.host.nft("delete table ip lab\n")
    assert (stopping.result(), world.gateway_leases()) == (0, {})


@pytest.mark.parametrize("part", ["labels", "annotations"])
def test_a_webhook_that_strips_our_lease_does_not_hide_us(lab, api, part):
    world = Gateways.of(lab, api, gateways=1)
    grant_rights(world)
    with closing(WebhookServer(api, api.host, ["127.0.0.1"])) as webhook:
        webhook.patch = [{"op": "add", "path": f"/metadata/{part}", "value": {"team": "a"}}]
        with CatchAll(api, "https://127.0.0.1:8443", kinds=[MUTATING], resources=["leases"]):
            for machine in everyone(world):
                machine.start(*BRIEF)
            eventually(world.unreached, 15, equals=[])
            names = [each["metadata"]["name"] for each in api.request("GET", LEASES)["items"]]
            assert sum(name.startswith("kubeletdnat") for name in names) == 2
            assert not any("another process" in each.agent.process.output() for each in everyone(world))


@pytest.mark.parametrize("refused", ["everybody", "gateways", "replicas"])
def test_no_connect_fails_and_no_stream_ends_while_writes_are_refused(lab, api, refused):
    world = Gateways.of(lab, api, replicas=2)
    world.start(*BRIEF)
    before = leased(world)
    with callers(world) as calls:
        if refused == "everybody":
            for role in BOARDS:
                may_only_read(api, role)
        else:
            for machine in world.gateways if refused == "gateways" else world.replicas[:1]:
                machine.filter("output", f"ip daddr {api.address} meta l4proto tcp reject with tcp reset")
        consistently(lambda: leased(world) == before, 3 * TTL)
        assert calls.losses() == []

        # Nor does it matter if somebody deletes the Leases that cannot be renewed.
        for kind in ("member", "gateway"):
            api.request("DELETE", f"{LEASES}?labelSelector=kubeletdnat.io/{kind}")
        consistently(lambda: not calls.losses(), TTL)
    assert any(each.agent.logs(msg="cannot announce ourselves; trying again") for each in everyone(world))


def test_an_idle_mesh_keeps_its_replica_while_writes_are_refused(lab, api):
    mesh = Mesh(lab, api)
    replica, worker = mesh.add_replica("replica"), mesh.add_worker("worker")
    mesh.start(*BRIEF)
    may_only_read(api, "control-plane")
    consistently(lambda: set(worker.peers()) == {replica.key}, 2 * TTL)
    assert mesh.unreached() == []


def test_after_an_etcd_restore_a_new_replica_is_reached_and_no_stream_ends(lab, private_api):
    api = private_api
    world = Gateways.of(lab, api)
    grant_rights(world)
    api.etcd.backup()
    for _ in range(300):  # far enough ahead that the restored server will not catch up
        api.heartbeat("worker")
    world.start()
    with callers(world) as calls:
        # As behind a balancer that holds connections back, nobody finds the server away.
        for machine in everyone(world):
            machine.filter("output", f"ip daddr {api.address} tcp flags syn drop")
        api.stop()
        api.etcd.restore()
        api.start()
        for machine in everyone(world):
            machine.host.nft("delete table ip lab\n")
        new, late = world.add_replica(), world.add_worker("late")
        new.start()
        eventually(lambda: new.host.ask(late.address), 60, equals="late")
        assert calls.losses() == []


def test_a_gateway_notices_an_api_server_that_vanished_without_a_reset(lab, api):
    world = Gateways.of(lab, api, replicas=0, gateways=1)
    (gateway,) = world.gateways
    gateway.start().wait_ready()
    sockets = gateway.host.run("ss", "-Htn", "state", "established", "dst", api.address).stdout
    gateway.filter(
        "input", f"tcp dport {{ {', '.join(re.findall(r':([0-9]+) +[^ ]+:6443', sockets))} }} drop"
    )
    replica = world.add_replica()
    replica.start()
    eventually(lambda: replica.host.ask(world.workers[0].address), 15, equals="worker")


def test_new_pods_that_cannot_reach_the_other_end_stay_unready_while_the_old_ones_serve(lab, api):
    world = Gateways.of(lab, api, gateways=1)
    world.start()
    old = everyone(world)
    with callers(world) as calls:
        gateway, replica = world.add_gateway(), world.add_replica()
        gateway.filter("output", "meta l4proto udp drop")
        replica.extra_flags = ["--endpoint", f"{world.balancer.address}:{PORT + 1}"]
        agents = [each.start("--ready-timeout", "8s") for each in (gateway, replica)]
        began = time.monotonic()
        eventually(lambda: {gateway.host.name, replica.host.name} <= holders(world), PATIENCE)
        consistently(lambda: not any(agent.ready() for agent in agents), began + 12 - time.monotonic())
        assert [agent.get("/readyz")[1].strip() for agent in agents] == [
            "no tunnel yet, while another pod may have one"
        ] * 2
        assert calls.losses() == []
    assert all(each.agent.ready() for each in old)

    gateway.host.nft("delete table ip lab\n")
    gateway.agent.wait_ready()
    assert not replica.agent.ready()

    # With nothing better left, its API server must be reachable.
    world.remove(old[0])
    replica.agent.wait_ready()


def holders(world):
    return {each["spec"]["holderIdentity"] for each in (world.leases() | world.gateway_leases()).values()}


def test_new_replicas_turn_ready_beside_the_leases_of_dead_ones_and_with_no_node(lab, api):
    world = Gateways.of(lab, api, gateways=1)
    world.start()
    eventually(lambda: "kubeletdnat.io/gateway-in-use" in str(world.leases()))
    for machine in everyone(world):
        world.remove(machine)
    api.delete_node("worker")
    for agent in [world.add_replica().start() for _ in range(2)]:
        agent.wait_ready(15)


@pytest.mark.parametrize("the_dead_are", ["older", "newer"])
def test_a_live_gateway_is_used_beside_the_leases_of_forty_dead_ones(lab, api, the_dead_are):
    world = Gateways.of(lab, api, gateways=1)
    (replica,), (gateway,) = world.replicas, world.gateways
    if the_dead_are == "newer":
        gateway.start().wait_ready()
        time.sleep(1)  # ages have whole seconds
    for number in range(1, 41):
        notes = {KEY: made_up_key(number), "kubeletdnat.io/addresses": f"198.19.0.{number}"}
        metadata = {"name": f"dead-{number}", "labels": {"kubeletdnat.io/gateway": "true"}}
        api.request("POST", LEASES, {"metadata": metadata | {"annotations": notes}})
    if the_dead_are == "older":
        gateway.start()
    replica.start()
    eventually(lambda: replica.host.ask(world.workers[0].address), 20, equals="worker")


def test_a_gateway_whose_clock_stepped_back_finds_its_replica_again(lab, api):
    world = Gateways.of(lab, api, gateways=1)
    world.start()
    (replica,), (gateway,) = world.replicas, world.gateways
    with replica.host.stream(world.workers[0].address) as stream:
        call_from_the_future(gateway, replica, (world.balancer.address, PORT), seconds=3600)
        for router in (world.balancer.host, world.router):
            router.run("conntrack", "--delete", "--proto", "udp")
        gateway.set_cable("down")
        eventually(lambda: world.answering(replica), equals=0)
        time.sleep(2)  # until it gives its session up
        gateway.set_cable("up")
        assert stream.echoes(timeout=60)
    assert replica.agent.logs(msg="forgot the handshakes of silent gateways")
