"""What is wrong with a Service, for the probe and for doctor alike."""

from collections.abc import Callable, Sequence
from enum import StrEnum

from chains.conntrack import Conntrack
from kubeletdnat.cluster.services import Service
from kubeletdnat.config import Config
from kubeletdnat.observe.dial import Result, Verdict, dial
from kubeletdnat.plan.calls import Call
from kubeletdnat.plan.targets import Target

# A pass over Services must end in seconds. Within a dial's timeout, this opens 500 sockets at most.
_CONNECTS_PER_SECOND = 200


class Flaw(StrEnum):
    """What the cluster tells us before any connect."""

    UNUSABLE = "cannot be dialled"  # the Service's `fault` says why
    EXTERNAL = "is an ExternalName"
    NO_READY_ENDPOINT = "has no ready endpoint"
    NO_KNOWN_ENDPOINT = "has no known endpoint"
    HEADLESS = "is headless"


def flaw_of(service: Service, config: Config, *, has_targets: bool) -> Flaw | None:
    if service.fault:
        return Flaw.UNUSABLE
    if service.external_name:
        return Flaw.EXTERNAL
    if service.endpoints == ():
        return Flaw.NO_READY_ENDPOINT
    if not has_targets:
        return Flaw.NO_KNOWN_ENDPOINT
    return Flaw.HEADLESS if service.users and not (service.cluster_ips or config.aggregator_routing) else None


def dial_targets(
    targets: Sequence[Target], conntrack: Conntrack, progress: Callable[[], None] = lambda: None
) -> list[tuple[Target, Result]]:
    calls, results = list(map(_call_for, targets)), {}
    for call, result in dial(dict.fromkeys(filter(None, calls)), conntrack, _CONNECTS_PER_SECOND):
        progress()
        results[call] = result
    return [
        (target, _judge(target, call and results[call])) for target, call in zip(targets, calls, strict=True)
    ]


def verdict_of(service: Service, results: Sequence[Result], config: Config) -> Result | None:
    """Of all its targets together. None if it is sound, and there is nothing to dial."""
    worst = min(results, key=lambda result: result.is_reached, default=None)
    flaw = flaw_of(service, config, has_targets=bool(results))
    if flaw in (Flaw.UNUSABLE, Flaw.NO_READY_ENDPOINT) and (not worst or worst.verdict == Verdict.NO_BACKEND):
        return Result(Verdict.NO_BACKEND, f"it {service.fault or flaw}")
    return worst


def _call_for(target: Target) -> Call | None:
    """Nothing that the cluster names is dialled in the seed. An address that is kept local is."""
    if target.kept_by and not target.service:
        return Call("", target.destination, target.destination.address, None)
    return target.call


def _judge(target: Target, result: Result | None) -> Result:
    if not result:
        return Result(Verdict.NOT_CARRIED, f"no flag leads to {target.destination}")
    is_down = result.verdict in (Verdict.REFUSED, Verdict.NO_ANSWER)
    if is_down and target.service and target.service.endpoints == ():
        return Result(Verdict.NO_BACKEND, f"{result.detail}; it {Flaw.NO_READY_ENDPOINT}")
    return result
