"""The faults. A far end is a gateway, or in the mesh a node with its agent."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from random import Random
from typing import NamedTuple

from tests.lab import Host, eventually
from tests.lab.mesh import Machine

from ..end import DEADLINE
from .rig import Rig, stop
from .rules import rule


class Fault(NamedTuple):
    name: str
    weight: int
    strike: Callable[[Rig, Machine, Random], None]
    at: str = "replicas"  # the list of the world's from which the victim comes
    needs_api: bool = False  # so the API server is never taken away as well


# A controller alone. Its link lives, so nothing is excused.


def _kill_controller(rig: Rig, victim: Machine, random: Random) -> None:
    with rig.api_away():
        victim.agent.kill()
        time.sleep(random.uniform(0, 1.6))
        victim.start()
        linger(rig)
    victim.agent.wait_ready(DEADLINE)
    if victim in rig.world.replicas:
        rig.wait_steady(rig.through(victim))


def _freeze_controller(rig: Rig, victim: Machine, random: Random) -> None:
    # Often for longer than a gateway waits for a replica's checks.
    with rig.api_away(), victim.agent.process.paused():
        time.sleep(random.uniform(0.5, 2))
    rig.wait_steady(rig.through(victim))


def _roll_agent(rig: Rig, node: Machine, _random: Random) -> None:
    with rig.api_away():
        stop(node)
        node.start()
        linger(rig)
    node.agent.wait_ready(DEADLINE)


# Silence that ends.


@contextmanager
def _frozen(machine: Machine) -> Iterator[None]:
    with machine.agent.process.paused():
        machine.signal_helper("STOP")
        yield
        machine.signal_helper("CONT")


@contextmanager
def cut_off(machine: Machine) -> Iterator[None]:
    machine.set_cable("down")
    yield
    machine.set_cable("up")


def _silence(how: Callable, rig: Rig, victim: Machine, random: Random) -> None:
    with rig.api_away(), rig.outage(rig.through(victim)), how(victim):
        time.sleep(random.uniform(0.2, 1.8))


def _silence_gateway(how: Callable, rig: Rig, gateway: Machine, random: Random) -> None:
    """Its users fail over, and it returns in time for their streams."""
    with rig.api_away():
        with rig.outage(rig.through(gateway)), how(gateway):
            time.sleep(random.uniform(0.2, 3))
        rig.wait_for_standby()


def _lose_gateway(rig: Rig, gateway: Machine, _random: Random) -> None:
    """For longer than streams wait. The excuse ends with their reset, so its return must cost nothing."""
    with rig.api_away():
        with rig.without(gateway), ExitStack() as fault:
            with rig.outage(rig.through(gateway), may_reset=True):
                fault.enter_context(cut_off(gateway))
            rig.wait_answering(1)
        rig.wait_for_standby()


def _lose_the_nodes(rig: Rig, gateway: Machine, _random: Random) -> None:
    with rig.api_away():
        with rig.outage(rig.through(gateway)), rule(gateway.host, "filter", "forward", 0, "drop"):
            rig.wait_left(gateway)
        for replica in rig.world.replicas:
            eventually(
                lambda one=replica: one.agent.metrics()["kubeletdnat_gateway_failing"], DEADLINE, equals=0
            )


def _flush(routers: Callable, rig: Rig, _victim: Machine, _random: Random) -> None:
    with rig.api_away(), rig.outage(rig.paths):
        for router in routers(rig.world):
            forget_flows(router, "udp")


def forget_flows(host: Host, protocol: str) -> int:
    """Gives how many there were."""
    deleted = []

    def delete() -> bool:
        result = host.run("conntrack", "--delete", "--proto", protocol, check=False)
        deleted.extend(result.stdout.splitlines())
        return "have been deleted" in result.stderr

    # The tool gives up if a flow ends between its listing and its deleting.
    eventually(delete, DEADLINE)
    return len(deleted)


def _kill_wireguard(rig: Rig, victim: Machine, _random: Random) -> None:
    with rig.api_away():
        with rig.outage(rig.through(victim)):
            before = victim.helpers()
            victim.signal_helper("KILL")
            eventually(lambda: set(victim.helpers()) - set(before), DEADLINE)
        if victim in rig.world.gateways:
            rig.wait_for_standby()


# Whole pods.


def _kill_agents_pod(rig: Rig, node: Machine, _random: Random) -> None:
    with rig.outage(rig.through(node)):
        with rig.api_away():
            node.agent.kill()
            node.signal_helper("KILL")
            time.sleep(0.5)
            node.start()
            linger(rig)
        node.agent.wait_ready(DEADLINE)


def _kill_gateway(rig: Rig, gateway: Machine, _random: Random) -> None:
    with rig.api_away(), rig.without(gateway):
        with rig.outage(rig.through(gateway), may_reset=True):
            rig.world.remove(gateway)
        (heir := rig.world.add_gateway()).start()
    heir.agent.wait_ready(DEADLINE)
    rig.meet(heir)
    rig.wait_for_standby()


def roll_gateway(rig: Rig, gateway: Machine, _random: Random) -> None:
    (heir := rig.world.add_gateway()).start().wait_ready(DEADLINE)
    rig.meet(heir)
    rig.hand_over(gateway)


def _kill_replica(rig: Rig, replica: Machine, _random: Random) -> None:
    rig.dismiss(replica)
    with rig.api_away():
        rig.world.remove(replica)
        (heir := rig.world.add_replica()).start()
        linger(rig)
    rig.admit(heir)


def roll_replica(rig: Rig, replica: Machine, _random: Random) -> None:
    (heir := rig.world.add_replica()).start()
    rig.admit(heir)
    rig.retire(replica)


def linger(rig: Rig) -> None:
    """Lets a controller that is starting meet the absence of the API server."""
    if rig.absence:
        time.sleep(1)


def _shared(slow: int) -> tuple[Fault, ...]:
    """`slow` is the weight of those after which a flow must be found anew."""
    return (
        Fault("replica's controller killed", 4, _kill_controller),
        Fault("replica's controller frozen", 4, _freeze_controller),
        Fault("replica killed", 2, _kill_replica),
        Fault("replica rolled", 2, roll_replica),
        Fault("replica frozen", 4, partial(_silence, _frozen)),
        Fault("replica cut off", 4, partial(_silence, cut_off)),
        Fault("replica's wireguard-go killed", slow, _kill_wireguard),
        Fault("balancer flushed", slow, partial(_flush, lambda world: [world.balancer.host])),
        Fault("NAT flushed", slow, partial(_flush, lambda world: [world.router])),
        Fault("balancer and NAT flushed", slow, partial(_flush, lambda world: world.borders.values())),
    )


GATEWAYS = (
    *_shared(slow=3),
    Fault("gateway's controller killed", 4, _kill_controller, "gateways"),
    Fault("gateway's controller frozen", 3, _freeze_controller, "gateways"),
    Fault("gateway killed", 4, _kill_gateway, "gateways"),
    Fault("gateway rolled", 4, roll_gateway, "gateways"),
    Fault("gateway frozen", 4, partial(_silence_gateway, _frozen), "gateways"),
    Fault("gateway cut off", 4, partial(_silence_gateway, cut_off), "gateways"),
    Fault("gateway cut off for long", 1, _lose_gateway, "gateways"),
    Fault("gateway loses the nodes", 2, _lose_the_nodes, "gateways"),
    Fault("gateway's wireguard-go killed", 4, _kill_wireguard, "gateways"),
)
# A node takes 16 s to give up a flow.
MESH = (
    *_shared(slow=1),
    Fault("agent's controller killed", 4, _kill_controller, "workers"),
    Fault("agent's controller frozen", 3, _freeze_controller, "workers"),
    Fault("agent killed", 2, _kill_agents_pod, "workers"),
    Fault("agent rolled", 3, _roll_agent, "workers"),
    Fault("agent frozen", 4, partial(_silence, _frozen), "workers"),
    Fault("node cut off", 4, partial(_silence, cut_off), "workers"),
    Fault("agent's wireguard-go killed", 1, _kill_wireguard, "workers"),
)
