"""The faults. Each returns once it has struck, with a function that ends it if it lasts."""

from collections.abc import Callable
from typing import NamedTuple

from .gateway import DRAIN_TIMEOUT, Gateway
from .replica import NODES, Replica
from .world import World


class Fault(NamedTuple):
    strike: Callable[[World], Callable[[], None] | None]
    is_harmless: bool  # every gateway returns in time, so no stream on a lane may be lost


def _in_use(world: World) -> Gateway:
    return world.by_key[world.dice.choice(world.replicas).choice.in_use]


def forget_all_flows(world: World) -> None:
    world.balancer.forget()


def forget_all_flows_twice(world: World) -> None:
    world.balancer.forget()
    world.run(1)
    world.seconds_until(world.is_whole, 120)
    world.balancer.forget()


def forget_one_flow(world: World) -> None:
    replica = world.dice.choice(world.replicas)
    world.balancer.forget(replica.peers[replica.choice.in_use].port)


def forget_the_nats_ports(world: World) -> None:
    world.balancer.forget_ports()


def move_flows(world: World) -> None:
    world.balancer.move_flows()


def _cut_off(world: World, members: list, seconds: float) -> None:
    for each in members:
        each.is_cut_off = True
    world.run(seconds)
    for each in members:
        each.is_cut_off = False


def blink(world: World) -> None:
    victims = world.dice.choice([[_in_use(world)], world.gateways, [world.dice.choice(world.replicas)]])
    _cut_off(world, victims, world.dice.choice([0.1, 0.3, 1, 3]))


def cut_off_for_long(world: World) -> None:
    victims = world.dice.choice([[_in_use(world)], world.gateways, [world.dice.choice(world.replicas)]])
    _cut_off(world, victims, world.dice.choice([8, 12, 40]))


def fill_a_queue(world: World) -> None:
    gateway = _in_use(world)
    for seconds in (0.2, 0.5, 1, 2, 2, 2, 1, 0.5, 0.2):
        gateway.queue = seconds
        world.run(0.5)
    gateway.queue = 0
    world.run(2)


def lose_the_nodes(world: World) -> Callable[[], None]:
    gateway = _in_use(world)
    gateway.reaches_nodes = False
    return lambda: setattr(gateway, "reaches_nodes", True)


def lose_a_node(world: World) -> None:
    world.dead_nodes.add(world.dice.choice(NODES))
    world.run(4)
    world.dead_nodes.clear()
    assert not any(each.choice.health.failing for each in world.replicas), (
        "a dead node was held against a gateway"
    )


def step_a_clock_back(world: World) -> None:
    _in_use(world).clock_offset -= 3600
    world.balancer.forget()


def kill_a_gateway(world: World) -> None:
    world.remove(_in_use(world))
    world.add_gateway()


def kill_a_gateway_while_rules_hang(world: World) -> None:
    for replica in world.replicas:
        replica.rules_hang_until = world.clock.now + 8
    kill_a_gateway(world)


def roll_the_gateways(world: World) -> None:
    old = world.dice.sample(world.gateways, len(world.gateways))
    for gateway in old:
        new = world.add_gateway()
        # As readiness does.
        world.seconds_until(lambda key=new.key: all(key in each.answered_at for each in world.replicas), 120)
        gateway.leave()
        for _ in range(world.dice.randrange(4)):
            world.run(0.5)
            assert world.works() or not world.must_lose_nothing, "a connect would fail in a rollout"
    world.seconds_until(lambda: not any(each.is_alive for each in old), DRAIN_TIMEOUT + 1)


def replace_a_replica(world: World) -> None:
    world.remove(world.dice.choice(world.replicas), lease_stays=world.dice.choice([0, 3]))
    world.replicas.append(Replica(world))


def without_the_api_server(fault: Fault) -> Fault:
    """The paths must heal before it returns."""

    def strike(world: World) -> Callable[[], None]:
        world.api.is_up = False
        end = fault.strike(world)
        return lambda: (end and end(), setattr(world.api, "is_up", True))

    strike.__name__ = f"{fault.strike.__name__}, with no API server"
    return Fault(strike, fault.is_harmless)


def stop_a_gateway(world: World) -> None:
    _in_use(world).leave()
    world.add_gateway()
    world.seconds_until(lambda: len(world.by_key) == 2, DRAIN_TIMEOUT + 1)


_OF_THE_NETWORK = (
    Fault(forget_all_flows, True),
    Fault(forget_one_flow, True),
    Fault(forget_the_nats_ports, True),
    Fault(move_flows, True),
    Fault(blink, True),
    Fault(lose_the_nodes, True),
    Fault(kill_a_gateway, False),
    Fault(stop_a_gateway, False),
)
FAULTS = (
    *_OF_THE_NETWORK,
    *_OF_THE_NETWORK,
    *map(without_the_api_server, _OF_THE_NETWORK),
    Fault(cut_off_for_long, False),
    Fault(forget_all_flows_twice, True),
    Fault(fill_a_queue, True),
    Fault(lose_a_node, True),
    Fault(step_a_clock_back, False),
    Fault(kill_a_gateway_while_rules_hang, False),
    Fault(roll_the_gateways, True),
    Fault(roll_the_gateways, True),
    Fault(replace_a_replica, True),
)
