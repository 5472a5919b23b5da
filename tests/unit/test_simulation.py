"""Both ends' machines together. tests/simulation/README.md has the method."""

import math

import pytest

from kubeletdnat.plan.gateways import Lane
from kubeletdnat.wireguard import timers
from kubeletdnat.wireguard.trials import Trials
from tests.simulation import faults
from tests.simulation.network import BALANCERS
from tests.simulation.replica import Replica
from tests.simulation.run import run
from tests.simulation.world import World


@pytest.mark.parametrize("first", range(0, 150, 30))
def test_each_fault_heals_and_all_comes_to_rest(first):
    assert len([healing for seed in range(first, first + 30) for healing in run(seed)]) == 300


def test_a_seed_replays_exactly():
    assert list(run(7)) == list(run(7)) != list(run(8))


def resets_at_each_move(monkeypatch):
    monkeypatch.setattr(timers, "GONE", timers.SILENT)


def stays_without_the_nodes(monkeypatch):
    monkeypatch.setattr(Trials, "_end", lambda self, trial, now: setattr(self, "due", math.inf))


def ignores_the_bytes(monkeypatch):
    monkeypatch.setattr(timers, "BYTES_PER_SECOND_OF_LIFE", math.inf)


def goes_on_sending_to_the_old_address(monkeypatch):
    monkeypatch.setattr(timers, "STILL", 178)


def leaves_without_draining(monkeypatch):
    monkeypatch.setattr("kubeletdnat.wireguard.drain.Drain.users", lambda *_: [])


@pytest.mark.parametrize(
    ("put_back", "fault", "complaint"),
    [
        (resets_at_each_move, faults.forget_one_flow, "reset too soon|found in time"),
        (stays_without_the_nodes, faults.lose_the_nodes, "no working path"),
        (ignores_the_bytes, faults.fill_a_queue, "moved with no need"),
        (goes_on_sending_to_the_old_address, faults.move_flows, "no working path|not back"),
        (leaves_without_draining, faults.roll_the_gateways, "left with a stream open"),
    ],
)
def test_a_fault_of_the_release_is_found(monkeypatch, put_back, fault, complaint):
    put_back(monkeypatch)
    with pytest.raises(AssertionError, match=f"{fault.__name__}.*({complaint})"):
        [list(run(seed, [faults.Fault(fault, is_harmless=True)])) for seed in range(10)]


def test_two_gateways_soon_find_two_replicas_behind_a_round_robin_balancer():
    worlds = (World(seed, "round-robin", 2) for seed in range(100))
    assert max(world.seconds_until(world.is_whole, 10) for world in worlds) < 3


def test_flows_that_a_passthrough_balancer_moves_are_replaced_within_five_seconds():
    for seed in range(40):
        world = World(seed, "hashed", 3)
        world.run(5)
        faults.move_flows(world)
        world.run(1)
        assert world.seconds_until(world.works, 30) < 4


@pytest.mark.parametrize("kind", BALANCERS)
def test_a_replica_that_is_never_found_costs_few_flows_and_holds_up_no_other(kind):
    world = World(1, kind, 2, gateways=1)
    world.replicas[0].is_cut_off = True
    world.run(120)
    before = world.flows_opened
    world.run(300)
    assert 30 <= world.flows_opened - before <= 60
    world.replicas.append(newcomer := Replica(world))
    world.run(3)
    assert newcomer.carrier(Lane.ZERO)
