"""Faults by which a call could go to the wrong place, or nowhere. Each shows that it took effect."""

import re
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from random import Random

from tests.lab import eventually
from tests.lab.mesh import Machine, Replica

from ..end import DEADLINE
from .faults import Fault, cut_off, forget_flows, linger
from .rig import Rig
from .rules import dropping, rule
from .world import DATABASE_PORT, ELDERS, HTTPS_PORT, IMPOSTOR, JUNIORS, TWINS, Twin

_FLAPS = 6


# Nodes that clash.


def _flap_twins(rig: Rig, replica: Replica, random: Random) -> None:
    gateway = rig.in_use[replica]
    lag = random.choice((gateway.agent.paused, partial(dropping, [gateway], "api0", "tcp")))
    rig.note(f"{gateway.name} lags")
    _register(rig, ELDERS)
    _wait_reached(rig, ELDERS)
    with lag():
        rules = gateway.host.netfilter()
        _register(rig, JUNIORS)
        with _dialling(rig, TWINS):
            for flap in range(_FLAPS):
                for twin in ELDERS:
                    rig.api.set_ready(twin.name, flap % 2 == 1)
                time.sleep(random.uniform(0.05, 0.3))
        # The gateway still leads the juniors' access addresses to the elders.
        with _dialling(rig, JUNIORS):
            _delete(rig, ELDERS)
            time.sleep(0.5)
        assert gateway.host.netfilter() == rules, f"{gateway.name} did not lag"
    with _dialling(rig, JUNIORS):
        _wait_reached(rig, JUNIORS)
    _delete(rig, JUNIORS)
    rig.wait_for_standby()


def _add_odd_gateway(rig: Rig, replica: Replica, _random: Random) -> None:
    """It knows no elder, so it gives their access addresses to the juniors. For a while it is alone."""
    world, usual = rig.world, list(rig.world.gateways)
    _register(rig, ELDERS)
    _register(rig, JUNIORS)
    _wait_reached(rig, ELDERS)
    networks = ["10.1.0.0/16", "fd00:1::/32", *(f"{twin.address}/32" for twin in JUNIORS)]
    (odd := world.add_gateway()).start(f"--node-cidr={','.join(networks)}")
    odd.agent.wait_ready(DEADLINE)
    rig.meet(odd)
    rig.wait_for_standby()
    with ExitStack() as alone:
        with _dialling(rig, TWINS, may_fail=True):
            with rig.outage(rig.paths, may_reset=True):
                for gateway in usual:
                    alone.enter_context(rig.without(gateway))
                    alone.enter_context(cut_off(gateway))
            assert set(rig.in_use.values()) == {odd}, "a replica does not use the only gateway"
        # The remote networks are the same at both ends, so they still carry their nodes.
        with _dialling(rig, TWINS):
            diagnosis = replica.command("doctor", check=False)
        rig.check()
        assert "--node-cidr" in diagnosis, f"doctor does not name the flag:\n{diagnosis}"
        with _dialling(rig, TWINS, may_fail=True), rig.outage(rig.paths):
            alone.close()
            eventually(lambda: odd not in map(world.in_use_by, world.replicas), DEADLINE)
    rig.hand_over(odd)
    _delete(rig, TWINS)


def _register(rig: Rig, twins: list[Twin]) -> None:
    for twin in twins:
        rig.api.add_node(twin.name, twin.address)
    _wait_planned(rig)


def _delete(rig: Rig, twins: list[Twin]) -> None:
    for twin in twins:
        rig.api.delete_node(twin.name)
    _wait_planned(rig)


def _wait_planned(rig: Rig) -> None:
    """Until then, an address outside the remote networks is rightly the seed's."""
    count = len(rig.api.list_nodes())
    for replica in rig.world.replicas:
        eventually(lambda one=replica: one.agent.metrics()["kubeletdnat_nodes"], DEADLINE, equals=count)


def _wait_reached(rig: Rig, twins: list[Twin]) -> None:
    for replica in rig.world.replicas:
        for twin in twins:
            name = eventually(partial(replica.host.ask, twin.address), DEADLINE)
            assert name == twin.name, f"wrong node: {replica.name} dialled {twin.name}, and got {name}"


@contextmanager
def _dialling(rig: Rig, twins: list[Twin], *, may_fail: bool = False) -> Iterator[None]:
    """The right node answers. Outside the remote networks, none may."""
    ending = threading.Event()

    def keep_dialling(replica: Replica, twin: Twin) -> None:
        must_answer = twin.is_remote and not may_fail
        while not ending.wait(0.05):
            name = replica.host.ask(twin.address, timeout=DEADLINE if must_answer else 0.3)
            rig.ledger.count("connects to clashing nodes")
            if name != twin.name and (name or must_answer):
                rig.ledger.violations.append(
                    f"wrong node: {replica.name} dialled {twin.name}, and got {name}"
                )

    with ThreadPoolExecutor(len(rig.world.replicas) * len(twins)) as threads:
        loops = [threads.submit(keep_dialling, one, twin) for one in rig.world.replicas for twin in twins]
        try:
            yield
        finally:
            ending.set()
    for loop in loops:
        loop.result()


def _claim_a_service(rig: Rig, _victim: Machine, random: Random) -> None:
    world, worker = rig.world, rig.world.workers[0]
    address, port, owner = random.choice(
        [
            (world.database, DATABASE_PORT, "database"),
            (world.services(worker)[0], HTTPS_PORT, worker.pod.name),
        ]
    )
    rig.note(f"it claims {address}:{port}")
    rig.api.add_node(IMPOSTOR.name, IMPOSTOR.address, address, port=port)
    _wait_planned(rig)
    for replica in world.replicas:
        name = replica.host.ask(address, port, DEADLINE)
        assert name == owner, f"wrong node: {replica.name} dialled {owner}, and got {name}"
        assert replica.agent.metrics().value("kubeletdnat_nodes", state="bad-port") == 1
    _delete(rig, [IMPOSTOR])


# A stream loses its translation. It may be reset, but it must not hang or leak.


def _lose_conntrack(rig: Rig, victim: Machine, _random: Random) -> None:
    paths = rig.through(victim)
    with rig.api_away(), rig.outage(paths, may_reset=True):
        forgotten = forget_flows(victim.host, "tcp")
        assert forgotten >= len(paths), f"{victim.name} lost {forgotten} entries, for {len(paths)} streams"


def _restart_container(rig: Rig, victim: Machine, _random: Random) -> None:
    is_gateway, key = victim in rig.world.gateways, victim.key
    with rig.outage(rig.through(victim), may_reset=True):
        with rig.api_away():
            victim.agent.kill()
            victim.signal_helper("KILL")
            victim.start()
            linger(rig)
        victim.agent.wait_ready(DEADLINE)
        assert victim.key != key, "its WireGuard outlived the container"
        if is_gateway:
            del victim.known_key
            rig.meet(victim)
    rig.wait_for_standby()


def _narrow_the_path(rig: Rig, _victim: Machine, _random: Random) -> None:
    world = rig.world
    with rig.api_away(), ExitStack() as narrow:
        for router in world.borders.values():
            # Before conntrack puts fragments together.
            fragments = 'iifname "eth0" ip frag-off & 0x3fff != 0 counter drop'
            narrow.enter_context(rule(router, "filter", "prerouting", -450, fragments))
            narrow.enter_context(rule(router, "filter", "output", 0, "icmp code frag-needed drop"))
            router.ip("link set dev eth0 mtu 1280")
            narrow.callback(router.ip, "link set dev eth0 mtu 1500")
        with world.router.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp:
            udp.sendto(bytes(1300), (world.balancer.address, 9))
        listing = partial(world.balancer.host.nft, "list table inet lab_prerouting\n")
        eventually(lambda: re.search("packets [1-9]", listing()), DEADLINE)
        for path in rig.paths:
            for target in path.targets:
                with path.replica.host.stream(target.dialled, timeout=DEADLINE) as stream:
                    assert stream.echoes(64_000, DEADLINE), f"a transfer hung: {path}, at {target.dialled}"


FAULTS = (
    Fault("clashing nodes flap", 3, _flap_twins, needs_api=True),
    Fault("gateway with another --node-cidr", 2, _add_odd_gateway, needs_api=True),
    Fault("Node claims a service", 2, _claim_a_service, needs_api=True),
    Fault("replica's conntrack flushed", 3, _lose_conntrack),
    Fault("gateway's conntrack flushed", 2, _lose_conntrack, "gateways"),
    Fault("replica's container restarted", 2, _restart_container),
    Fault("gateway's container restarted", 2, _restart_container, "gateways"),
    Fault("narrow path", 2, _narrow_the_path),
)
