"""One seeded run: a world, faults in turn, and after each the checks that it heals and comes to rest."""

from collections.abc import Iterator, Sequence
from random import Random
from typing import NamedTuple

from kubeletdnat.wireguard import timers

from .faults import FAULTS, Fault
from .network import BALANCERS
from .world import World

FAULTS_PER_SEED = 10
# A random balancer gives no sure bound, and a search that has lasted long has slowed down.
LONGEST_HEALING, LONGEST_IN_A_FAIR_WORLD = 120.0, 12.0
_REST, _LONGEST_RESET = 1.5, 10.0


class Healing(NamedTuple):
    fault: str
    seconds: float  # from the fault's end, or its beginning if it lasts, until new connections work


def run(seed: int, faults: Sequence[Fault] = FAULTS) -> Iterator[Healing]:
    dice = Random(seed)
    kind, (replicas,) = dice.choice(BALANCERS), dice.choices([1, 2, 3, 10], [30, 45, 22, 3])
    round_trip, loss = dice.choice([0.002, 0.002, 0.05, 0.3]), dice.choice([0, 0, 0.05])
    world, name = World(seed, kind, replicas, round_trip=round_trip, loss=loss), "the start"
    # Elsewhere a search can take longer than streams wait, since each try takes a round trip.
    is_fair = not loss and round_trip <= (0.05 if replicas <= 3 else 0.002)
    try:
        _come_to_rest(world)
        for fault in dice.choices(faults, k=FAULTS_PER_SEED):
            name, world.must_lose_nothing = fault.strike.__name__, is_fair and fault.is_harmless
            yield Healing(name, _strike(world, fault))
    except AssertionError as error:
        where = f"{replicas} replicas, {kind}, round trip {round_trip} s, loss {loss}"
        raise AssertionError(f"seed {seed} ({where}), {name}, at {world.clock.now:.2f} s: {error}") from error


def _strike(world: World, fault: Fault) -> float:
    for replica in world.replicas:
        replica.open_streams(world.dice.choice([1, 4, 12]))
    end = fault.strike(world)
    # What was on its way proves nothing.
    world.run(lag := 2 * timers.CHECK_PERIOD + 2 * world.round_trip)
    bound = LONGEST_IN_A_FAIR_WORLD if world.must_lose_nothing else LONGEST_HEALING
    began, seconds = world.clock.now - lag, lag + world.seconds_until(world.works, bound)
    assert seconds <= bound, "no working path was found in time"
    if end:
        end()
    assert (
        world.seconds_until(lambda: not _hangs(world), began + seconds + _LONGEST_RESET - world.clock.now)
        < bound
    ), "a stream hangs on a gateway that is gone"
    _come_to_rest(world)
    return seconds


def _hangs(world: World) -> bool:
    return any(not each.gateway.is_alive for one in world.replicas for each in one.open())


def _come_to_rest(world: World) -> None:
    """Nobody searches for a living replica, and none changes its choice."""
    assert world.seconds_until(world.is_whole, LONGEST_HEALING) <= LONGEST_HEALING, "a gateway is not back"
    loss, world.loss = world.loss, 0

    def activity() -> list[tuple[int, int]]:
        return [(world.offers[each.key], each.changes) for each in world.replicas]

    for _ in range(20):
        before = activity()
        world.run(_REST)
        if activity() == before and world.is_whole():
            world.loss = loss
            return
    raise AssertionError("it does not come to rest")
