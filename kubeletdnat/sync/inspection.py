"""Comparing the kernel with the plan, for the commands that change nothing. They take no lock."""

from collections.abc import Mapping
from contextlib import closing
from typing import NamedTuple

from chains.addresses import Destination
from kubeletdnat.config import Config
from kubeletdnat.plan.desired import Desired
from kubeletdnat.plan.gateways import Gateways
from kubeletdnat.plan.network import LocalNetwork
from kubeletdnat.plan.observations import Observations
from kubeletdnat.plan.planner import Planner
from kubeletdnat.sync import captured
from kubeletdnat.sync.kernel import Drift, Kernel
from kubeletdnat.sync.outcomes import Step
from kubeletdnat.wireguard.checks import Checker
from kubeletdnat.wireguard.wg import LivePeer


class KernelState(NamedTuple):
    backend: str
    why_backend: str
    network: LocalNetwork
    drift: Drift
    failures: Mapping[Step, str]  # why a step's part of the kernel could not be read
    captured: tuple[Destination, ...]  # open connections that a remote network would take
    live_peers: Mapping[str, LivePeer]
    gateways: Gateways  # with the one that the kernel has in use
    round_trips: Mapping[str, float]  # to each gateway that answers, by key


def inspect(config: Config, kernel: Kernel, observations: Observations) -> tuple[Desired, KernelState]:
    planner = Planner(config, kernel.public_key)
    planner.update(kernel.inherited)
    planner.update(observations)
    desired = planner.update(Observations().set(kernel.routes.read()))
    round_trips: Mapping[str, float] = {}
    if desired.gateways.known:
        with closing(Checker(config.interface)) as checker:
            checker.follow(desired.gateways.known)
            desired = planner.update(Observations().set(checker.run_once()))
            round_trips = checker.round_trips()
    kernel.reframe(desired.frame)
    drift, failures = kernel.compare(desired, Step)
    return desired, KernelState(
        backend=kernel.choice.backend.name,
        why_backend=kernel.choice.why,
        network=kernel.routes.network,
        drift=drift,
        failures=failures,
        captured=tuple(captured.by_remote_networks(desired)),
        live_peers=kernel.peers.live,
        gateways=desired.gateways._replace(in_use=kernel.peers.gateway),
        round_trips=round_trips,
    )
