"""What `status` and `doctor` find on a router. They ask the pods afresh, and read the kernel."""

import asyncio
import http.client
import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import closing

from chains.flows import Flows
from kubeletdnat.cluster.pods import LABEL, PODS, PORT_NAME, Pod
from kubeletdnat.cluster.snapshot import connect
from kubeletdnat.cluster.watch import list_all
from kubeletdnat.config import Config
from kubeletdnat.doctor.findings import Finding, broken, count, first_of, ok, skipped, warning
from kubeletdnat.doctor.scrape import Scrape
from kubeletdnat.doctor.subject import PATIENCE
from kubeletdnat.errors import ApiError, InputError
from kubeletdnat.host import sysctls
from kubeletdnat.plan.observations import Observations
from kubeletdnat.plan.planner import Planner
from kubeletdnat.plan.seed import INITIATION, CalledInIPv6, Sidecar, State
from kubeletdnat.router.inquiry import ask_once
from kubeletdnat.sync.kernel import Kernel
from kubeletdnat.sync.outcomes import Step

_REMEDIES = {
    State.NO_ANSWER: f"See whether its sidecar runs, and let us reach its port {PORT_NAME}.",
    State.NO_KEY: "It needs --wireguard, and version 0.2 or newer. If it uses another tunnel, all is well.",
    State.KEY_TAKEN: "Give each replica a --key-file of its own, or none.",
}
_READ_THE_LOG = "Read the router's log, and restart its container."


def read_pods(config: Config) -> Mapping[str, Pod]:
    return list_all(connect(config), PODS, config.timeout, patience=PATIENCE)


class RouterInspection:
    """It changes nothing."""

    def __init__(self, config: Config, pods: Mapping[str, Pod]) -> None:
        kernel = Kernel(config)
        self.config, entries = config, list(Flows().entries())
        observations = Observations().add(Sidecar, asyncio.run(ask_once(pods.values())))
        if any(len(entry.to) == 16 for entry in entries):
            observations.set(CalledInIPv6())
        desired = Planner(config).update(observations)
        self.seed, (flows, _) = desired.seed, desired.seed.sort_flows(entries)
        self.sidecars = sorted(self.seed.sidecars.values(), key=lambda each: each.pod.name)
        self.answered = Counter(name for name in flows for entry in flows[name] if entry.is_answered)
        self.unanswered = Counter(name for name in flows for entry in flows[name] if not entry.is_answered)
        self.drift, self.unreadable = kernel.compare(desired, Step)

    def why_not(self, sidecar: Sidecar) -> str:
        match self.seed.state(sidecar):
            case State.NO_ANSWER:
                return f"port {sidecar.pod.port} gives no key: {sidecar.silence}"
            case State.NO_KEY:
                return "it has no key to tell"
            case State.KEY_TAKEN:
                return f"the older pod {self.seed.holders[sidecar.key].pod.name} has its key"
        return ""


def diagnose_router(config: Config, target: str | None) -> dict[str, Finding]:
    if target:
        raise InputError("a router's doctor takes no target; `kubeletdnat status` lists each pod")
    try:
        pods = read_pods(config)
        api = ok(f"{count(len(pods), 'pod')} with the label {LABEL}")
    except ApiError as error:
        pods, api = {}, broken(str(error), "Mend that. Meanwhile flows go on, and no new replica is found.")
    seen = RouterInspection(config, pods)
    checks: dict[str, Callable[[RouterInspection], Finding]] = {
        "rules": _check_rules,
        "forwarding": _check_forwarding,
        "port": _check_port,
        "keys": _check_keys,
        "flows": _check_flows,
    }
    blind = ("keys", "flows") if api.remedy else ()
    return {"api": api} | {
        name: skipped("needs api") if name in blind else check(seen) for name, check in checks.items()
    }


def _check_rules(seen: RouterInspection) -> Finding:
    drift = seen.drift._replace(forwarding=[])
    if faults := [*seen.unreadable.values(), *drift.shared_faults()]:
        return broken(first_of(faults), f"A running router repairs this at once. {_READ_THE_LOG}")
    return ok(f"only handshakes reach UDP port {seen.config.listen_port}, and flows are translated")


def _check_forwarding(seen: RouterInspection) -> Finding:
    if off := seen.drift.forwarding:
        remedy = f"A running router turns it on if it may. Otherwise {sysctls.remedy(off[0])}."
        return broken(f"forwarding is off: {sysctls.dotted(off[0])} is 0", remedy)
    return ok("on")


def _check_port(seen: RouterInspection) -> Finding:
    """Sends a handshake for no key, which the router must count."""
    if not (address := seen.config.metrics_address):
        return skipped("needs --metrics-address")
    packet, port = INITIATION.opening + os.urandom(INITIATION.size - 4), seen.config.listen_port
    try:
        before = _scrape(*address).total("router_handshakes_total")
        for _ in range(10):
            with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp:
                udp.sendto(packet, ("127.0.0.1", port))
            time.sleep(0.05)
            if _scrape(*address).total("router_handshakes_total") != before:
                return ok(f"the router reads handshakes at UDP port {port}")
    except (OSError, http.client.HTTPException, ValueError) as error:
        return broken(f"the router does not answer, so no new flow is routed: {error}", _READ_THE_LOG)
    remedy = f"It reads none until it is ready. If it is, look for another program's rule. {_READ_THE_LOG}"
    return broken(f"the router did not read our handshake to UDP port {port}", remedy)


def _scrape(host: str, port: int) -> Scrape:
    with closing(http.client.HTTPConnection(host or "127.0.0.1", port, timeout=3)) as connection:
        connection.request("GET", "/metrics")
        return Scrape(connection.getresponse().read(), ["router_handshakes_total"])


def _check_keys(seen: RouterInspection) -> Finding:
    lacking = [each for each in seen.sidecars if seen.why_not(each) and not each.pod.is_leaving]
    if not lacking:
        return ok(f"{count(len(seen.seed.holders), 'replica')} told a key")
    # One that is starting, or has another tunnel, is no fault of ours.
    faulty = [each for each in lacking if seen.seed.state(each) != State.NO_KEY and not each.pod.is_unready]
    shown = faulty or lacking
    detail = first_of([f"{each.pod.name}: {seen.why_not(each)}" for each in shown])
    return (broken if faulty else warning)(detail, _REMEDIES[seen.seed.state(shown[0])])


def _check_flows(seen: RouterInspection) -> Finding:
    """The other routers may carry a replica's flows, so only the replica knows whether it is reached."""
    unreached = [each.pod.name for each in seen.sidecars if each.is_unreached]
    if called := [name for name in unreached if seen.unanswered[name]]:
        return broken(
            f"we pass handshakes on to {first_of(called)}, and no answer comes back",
            "Let our UDP reach that pod in any NetworkPolicy. Then run doctor there.",
        )
    if unreached:
        return (broken if len(unreached) == len(seen.seed.holders) else warning)(
            f"no gateway reaches {first_of(unreached)}, and no handshake for it comes here",
            "Check the router's Service, its balancer and firewalls. Then run doctor in that pod.",
        )
    return ok(f"{count(seen.answered.total(), 'flow')} to {count(len(seen.answered), 'replica')}")
