"""Faults by which the tunnel could lock itself out. Each shows that it took effect."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from random import Random

from tests.lab import consistently, eventually
from tests.lab.gateways import PORT
from tests.lab.handshake import call_from_the_future
from tests.lab.mesh import KEY, LEASES, Machine, made_up_key

from ..end import DEADLINE
from .faults import Fault, roll_gateway, roll_replica
from .rig import Rig, stop
from .rules import dropping
from .world import MEMBER_TTL

# What the product promises, in seconds.
_JOINING, _RECOVERY = 15, 60
# A member that nobody answers turns ready in less than half of this.
_UNREADY = 8
_DEAD_GATEWAYS = 32


def _replace_control_plane(failure_policy: str, rig: Rig, _victim: Machine, _random: Random) -> None:
    world = rig.world
    world.policy.install(failure_policy)
    for replica in list(world.replicas):
        rig.dismiss(replica)
        world.remove(replica)
    for _ in range(3):
        home = world.add_replica()
        home.start()
    # Or the tunnel could come before the first write, for all that we could show.
    with dropping([home], "eth0", "udp"):
        world.policy.server.requests.clear()
        world.start_api()
        began = time.monotonic()
        world.wait_known(home, world.gateways)
        assert not world.policy.server.requests, "the webhooks were reached with no tunnel"
    with _within(_JOINING, "admission", began):
        eventually(world.policy.trouble, DEADLINE, equals=None)
    rig.admit(*world.replicas)
    world.policy.install("Fail")


# No renewals, for longer than --member-ttl. Nothing is excused.


@contextmanager
def _webhook_down(rig: Rig) -> Iterator[None]:
    rig.world.policy.server.close()
    yield
    rig.world.policy.serve()


@contextmanager
def _leases_denied(rig: Rig) -> Iterator[None]:
    server = rig.world.policy.server
    server.allows = lambda request: request["resource"]["resource"] != "leases"
    yield
    server.allows = lambda _: True


def _refuse_leases(how: Callable, rig: Rig, replica: Machine, random: Random) -> None:
    """A new pod needs no webhook's consent, so there is time for a rollout."""
    with _unrenewed(rig, rig.world.members, how(rig)):
        assert rig.world.policy.trouble(), "Leases can still be written"
        match random.randrange(3):
            case 0 if replica is not rig.api.home:
                rig.note(f"{replica.name} is rolled meanwhile")
                roll_replica(rig, replica, random)
            case 1:
                rig.note(f"{rig.in_use[replica].name} is rolled meanwhile")
                roll_gateway(rig, rig.in_use[replica], random)


def _fill_etcd(rig: Rig, _victim: Machine, _random: Random) -> None:
    with _unrenewed(rig, rig.world.members, rig.api.etcd.full()):
        pass


def _cut_gateways_from_api(rig: Rig, _victim: Machine, _random: Random) -> None:
    with _unrenewed(rig, rig.world.gateways, dropping(rig.world.gateways, "api0", "tcp")):
        pass


@contextmanager
def _unrenewed(rig: Rig, members: list[Machine], cause: AbstractContextManager) -> Iterator[None]:
    world, keys = rig.world, [member.key for member in members]

    def renewals() -> set[tuple[str, str]]:
        leases = world.leases() | world.gateway_leases()
        return {(key, leases[key]["spec"]["renewTime"]) for key in keys if key in leases}

    with cause:
        ends = time.monotonic() + 1.5 * MEMBER_TTL
        time.sleep(1)  # for the writes that were under way
        before = renewals()
        yield
        time.sleep(max(0, ends - time.monotonic()))
        assert renewals() <= before, "a Lease was renewed"
    world.wait_renewed()


# What the API server says is stale, or crowded.


def _restore_etcd(rig: Rig, replica: Machine, random: Random) -> None:
    world, etcd = rig.world, rig.api.etcd
    etcd.backup()
    future = etcd.advance(1500)
    # Every watch of Leases is now at a version that the backup has not reached.
    world.wait_renewed()
    rig.api.stop()
    etcd.restore()
    world.start_api()
    with _within(_RECOVERY, "reaching a new replica"):
        (heir := world.add_replica()).start()
        rig.admit(heir)
    assert etcd.advance(1) < future, "etcd has caught up with the watches, so the restore tested nothing"
    rig.retire(replica)
    # The replicas' watches were as far ahead.
    roll_gateway(rig, random.choice(world.gateways), random)


def _crowd_with_the_dead(rig: Rig, gateway: Machine, random: Random) -> None:
    world = rig.world
    taken = {lease["metadata"]["name"] for lease in rig.api.request("GET", LEASES)["items"]}
    model = eventually(lambda: world.gateway_leases().get(gateway.known_key), DEADLINE)
    settings = {name: text for name, text in model["metadata"]["annotations"].items() if "settings" in name}
    free = {name: n for n in range(1, 64) if (name := f"kubeletdnat-198-19-0-{n}") not in taken}
    dead = list(free)[:_DEAD_GATEWAYS]
    for name in dead:
        notes = settings | {KEY: made_up_key(name), "kubeletdnat.io/addresses": f"198.19.0.{free[name]}"}
        metadata = {"name": name, "labels": model["metadata"]["labels"], "annotations": notes}
        spec = model["spec"] | {"holderIdentity": name, "leaseDurationSeconds": 3600}
        rig.api.request("POST", LEASES, {"metadata": metadata, "spec": spec})
    time.sleep(1)  # ages have whole seconds
    roll_gateway(rig, gateway, random)
    assert len(world.gateway_leases()) > _DEAD_GATEWAYS, "the dead gateways' Leases went too soon"
    for name in dead:
        rig.api.request("DELETE", f"{LEASES}/{name}")


# A rollout that must halt.


def _block_gateway(rig: Rig, gateway: Machine, _random: Random) -> None:
    heir = rig.world.add_gateway()
    with dropping([heir], "eth0", "udp"):
        _stays_unready(rig, heir, rig.world.replicas)
    heir.agent.wait_ready(DEADLINE)
    rig.meet(heir)
    rig.hand_over(gateway)


def _block_replica(rig: Rig, replica: Machine, _random: Random) -> None:
    heir = rig.world.add_replica()
    with dropping([heir], "eth0", "udp"):
        _stays_unready(rig, heir, rig.world.gateways)
    rig.admit(heir)
    rig.retire(replica)


def _mistype_endpoint(rig: Rig, _victim: Machine, _random: Random) -> None:
    heir = rig.world.add_replica()
    heir.extra_flags = ["--endpoint", f"{rig.world.balancer.address}:{PORT + 1}"]
    _stays_unready(rig, heir, rig.world.gateways)
    stop(heir)
    rig.world.remove(heir)


def _stays_unready(rig: Rig, heir: Machine, other_end: list[Machine]) -> None:
    heir.start()
    rig.world.wait_known(heir, other_end)
    consistently(lambda: not heir.agent.ready(), _UNREADY)
    assert not any(peer.handshake for peer in heir.peers().values()), f"{heir.name} has a tunnel after all"


def _step_clock_back(rig: Rig, gateway: Machine, random: Random) -> None:
    world = rig.world
    replica = random.choice(world.replicas)
    rig.note(f"{replica.name} has the handshake")
    key = replica.key
    with rig.api_away():
        with rig.without(gateway), ExitStack() as lost:
            with rig.outage(rig.through(gateway), may_reset=True):
                call_from_the_future(gateway, replica, (world.balancer.address, PORT), 3600)
                lost.enter_context(dropping([gateway], "eth0", "udp"))
            # It has given up its session, so only a handshake can bring it back.
            eventually(lambda: key in (peers := gateway.peers()) and not peers[key].handshake, DEADLINE)
        with _within(_RECOVERY, "a new handshake"):
            rig.wait_for_standby()


@contextmanager
def _within(seconds: int, what: str, began: float = 0) -> Iterator[None]:
    began = began or time.monotonic()
    yield
    took = time.monotonic() - began
    assert took < seconds, f"{what} took {took:.0f} s, and is promised in {seconds}"


_at_api = partial(Fault, needs_api=True)

FAULTS = (
    _at_api("control plane replaced, fail-closed", 2, partial(_replace_control_plane, "Fail")),
    _at_api("control plane replaced, fail-open", 2, partial(_replace_control_plane, "Ignore")),
    _at_api("webhook's pod down", 1, partial(_refuse_leases, _webhook_down)),
    _at_api("Leases denied", 1, partial(_refuse_leases, _leases_denied)),
    _at_api("etcd full", 1, _fill_etcd),
    _at_api("gateways without the API server", 1, _cut_gateways_from_api),
    _at_api("etcd restored", 1, _restore_etcd),
    _at_api("32 dead gateways", 1, _crowd_with_the_dead, "gateways"),
    _at_api("new gateway without UDP", 1, _block_gateway, "gateways"),
    _at_api("new replica without UDP", 1, _block_replica),
    _at_api("new replica with a mistyped endpoint", 1, _mistype_endpoint),
    Fault("gateway's clock stepped back", 1, _step_clock_back, "gateways"),
)
