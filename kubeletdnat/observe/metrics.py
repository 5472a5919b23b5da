"""Our metrics. Every label has a fixed set of values, so the series do not grow with the fleet.

A test holds docs/reference.md to this file.
"""

import platform
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from kubeletdnat import __version__
from kubeletdnat.cluster.webhooks import Match
from kubeletdnat.config import Config
from kubeletdnat.observe.dial import Verdict
from kubeletdnat.observe.gateway_metrics import GatewayMetrics
from kubeletdnat.observe.stderr import StderrHandler
from kubeletdnat.plan.problems import Reason
from kubeletdnat.sync.outcomes import Step
from kubeletdnat.sync.status import Status
from kubeletdnat.wireguard import wg

# Dashboards made for Kubermatic's controller select by this.
_CONTROLLER = "kkp-kubeletdnat-controller"
_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_WRITING = tuple(
    step for step in Step if step not in (Step.DRIFT_CHECK, Step.FLOWS, Step.CONNTRACK, Step.STREAMS)
)
_REPAIRING = tuple(step for step in _WRITING if step != Step.NODE_ROUTES)
_FAILING = (*Step, "list", "watch", "announce", "events")
_NOT_REACHED = Verdict.WRONG_PATH, Verdict.REFUSED, Verdict.NO_ANSWER
_SERVICE_NOT_REACHED = (*_NOT_REACHED, Verdict.NOT_CARRIED, Verdict.NO_BACKEND)


class _DroppedRecords(Collector):
    def collect(self) -> Iterable[CounterMetricFamily]:
        text = "Log records that nobody read in time."
        yield CounterMetricFamily("kubeletdnat_log_records_dropped", text, StderrHandler.dropped)


class Metrics:
    """A scrape reads the last round's status and takes no lock of the loop's, so it cannot delay a round."""

    def __init__(self, config: Config, status: Status) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._status = status
        self.read_round_trips: Callable[[], Mapping[str, float]] = dict
        self._observed_at: float | None = None  # the oldest event that is not yet in the kernel
        self._describe_state(config)
        self._describe_rounds()
        self._describe_reconciles()
        if config.probe_period:
            self._describe_probe()
            self._describe_services()
        if config.wireguard:
            self._describe_peers()
            self.registry.register(GatewayMetrics(lambda: self._status, lambda: self.read_round_trips()))

    # What happened

    def failed(self, step: str) -> None:
        self._failures.labels(step).inc()

    def touch_api(self) -> None:
        self._api_contact.set_to_current_time()

    def observed(self, at: float) -> None:
        self._observed_at = self._observed_at or at

    def record(self, status: Status, seconds: float) -> None:
        self._status, outcomes = status, status.outcomes
        if outcomes and not status.failures:
            self._last_sync.set_to_current_time()
        for step, outcome in outcomes.items():
            for counter, applies in (
                (self._writes, outcome.wrote),
                (self._repairs, outcome.is_repair),
                (self._failures, outcome.error),
            ):
                if applies:
                    counter.labels(step).inc()
            self._forgotten.inc(outcome.forgotten)
            if outcome.committed_at and self._observed_at:
                self._latency.observe(outcome.committed_at - self._observed_at)
        if Step.RULES not in status.failures:
            self._observed_at = None
        # Most rounds only glance at the kernel, and would drown the others.
        if any(outcome.wrote or outcome.error or outcome.compared for outcome in outcomes.values()):
            has_failed = any(outcome.error for outcome in outcomes.values())
            self._duration.observe(seconds)
            self._reconcile_time.labels(_CONTROLLER).observe(seconds)
            self._reconciles.labels(_CONTROLLER, "error" if has_failed else "success").inc()
            self._reconcile_errors.inc(has_failed)

    def record_probe(self, verdicts: Mapping[Verdict, int]) -> None:
        self._reachable.set(verdicts.get(Verdict.REACHED, 0))
        for verdict in _NOT_REACHED:
            self._unreachable.labels(verdict).set(verdicts.get(verdict, 0))

    def record_services(self, verdicts: Mapping[Verdict, int], *, is_complete: bool) -> None:
        self._services_reachable.set(verdicts.get(Verdict.REACHED, 0))
        for verdict in _SERVICE_NOT_REACHED:
            self._services_unreachable.labels(verdict).set(verdicts.get(verdict, 0))
        self._services_listed.set(is_complete)

    def record_blockers(self, matches: Mapping[Match, int]) -> None:
        for match in (Match.CERTAIN, Match.POSSIBLE):
            self._blockers.labels(match.name.lower()).set(matches.get(match, 0))

    def record_path(self, is_up: bool) -> None:
        self._path_up.set(is_up)

    # What there is

    def _describe_state(self, config: Config) -> None:
        build = self._gauge("build_info", "The version, in labels.", "version", "python")
        build.labels(__version__, platform.python_version()).set(1)
        backend = self._gauge("backend_info", "The backend and role, in labels.", "backend", "role")
        backend.labels(self._status.backend, config.role).set(1)

        self._gauge("rules", "Translations in the kernel.").set_function(lambda: self._status.rules)
        self._last_sync = self._gauge("last_sync_timestamp_seconds", "When the kernel was last known right.")
        self._api_contact = self._gauge(
            "last_api_contact_timestamp_seconds", "When the API server last answered."
        )
        link = self._gauge("vpn_interface_up", "Whether the VPN interface is up and has a carrier.")
        link.set_function(lambda: self._status.network.tunnel_state == "up")
        refused = self._gauge("routes_refused", "Routes left out because they would cut a lifeline.")
        refused.set_function(lambda: len(self._status.refusals))

        nodes = self._gauge("nodes", "Nodes, programmed or by their first problem.", "state")
        _read_at_scrape(
            nodes, (*Reason, "programmed", "pending"), lambda state: self._status.nodes.get(state, 0)
        )
        self.registry.register(_DroppedRecords())

    def _describe_rounds(self) -> None:
        self._duration = self._histogram("kubeletdnat_sync_duration_seconds", "Time taken by a round.")
        self._latency = self._histogram(
            "kubeletdnat_event_to_kernel_seconds", "From a Node's change to its rules' commit."
        )
        self._writes = self._by_step("writes", "Writes to the kernel.", _WRITING)
        self._failures = self._by_step("failures", "Failed steps.", _FAILING)
        self._repairs = self._by_step("drift_repairs", "Repairs of what somebody else changed.", _REPAIRING)
        self._forgotten = self._counter("kubeletdnat_conntrack_deletions", "Stale conntrack entries deleted.")

    def _describe_reconciles(self) -> None:
        stem = "controller_runtime_reconcile"
        self._reconciles = self._counter(stem, "Rounds, by result.", "controller", "result")
        for result in ("success", "error", "requeue", "requeue_after"):
            self._reconciles.labels(_CONTROLLER, result)
        errors = self._counter(f"{stem}_errors", "Rounds in which a step failed.", "controller")
        self._reconcile_errors = errors.labels(_CONTROLLER)
        self._reconcile_time = self._histogram(f"{stem}_time_seconds", "Time taken by a round.", "controller")
        self._reconcile_time.labels(_CONTROLLER)

    def _describe_probe(self) -> None:
        self._reachable = self._gauge("nodes_reachable", "Nodes that the probe reached by the right path.")
        self._unreachable = self._gauge("nodes_unreachable", "Nodes that the probe did not reach.", "reason")
        self._path_up = self._gauge("path_up", "Whether any node answers the probe.")
        self.record_probe({})

    def _describe_services(self) -> None:
        those = "Services of webhooks and aggregated APIs that the probe"
        self._services_reachable = self._gauge("services_reachable", f"{those} reached by the right path.")
        self._services_unreachable = self._gauge("services_unreachable", f"{those} did not reach.", "reason")
        self._services_listed = self._gauge("services_listed", "Whether the probe could read them all.")
        text = "Webhooks behind the gateways that could keep a new gateway from starting."
        self._blockers = self._gauge("blocking_webhooks", text, "match")
        self.record_services({}, is_complete=False)
        self.record_blockers({})

    def _describe_peers(self) -> None:
        peers = self._gauge("peers", "WireGuard peers, by their last handshake.", "handshake")
        _read_at_scrape(peers, wg.HANDSHAKE_STATES, self._count_peers)
        age = self._gauge("peer_handshake_age_seconds", "Age of the oldest last handshake among the peers.")
        age.set_function(self._oldest_handshake)

    def _count_peers(self, state: str) -> int:
        now = time.time()
        states = [wg.handshake_state(peer, now) for peer in self._status.live_peers.values()]
        # The interface is read at each resync, and knows of no handshake with a peer added since.
        states += ["never"] * (self._status.peers - len(states))
        return states.count(state)

    def _oldest_handshake(self) -> float:
        times = [peer.handshake for peer in self._status.live_peers.values() if peer.handshake]
        return time.time() - min(times) if times else 0.0

    # Each kind of metric, in our registry

    def _gauge(self, name: str, text: str, *labels: str) -> Gauge:
        return Gauge(f"kubeletdnat_{name}", text, labels, registry=self.registry)

    def _counter(self, full_name: str, text: str, *labels: str) -> Counter:
        return Counter(full_name, text, labels, registry=self.registry)

    def _histogram(self, full_name: str, text: str, *labels: str) -> Histogram:
        return Histogram(full_name, text, labels, buckets=_BUCKETS, registry=self.registry)

    def _by_step(self, name: str, text: str, steps: Iterable[str]) -> Counter:
        """Each series starts at zero, or `rate` would miss its first rise."""
        counter = self._counter(f"kubeletdnat_{name}", text, "step")
        for step in steps:
            counter.labels(step)
        return counter


def _read_at_scrape(gauge: Gauge, label_values: Iterable[str], read: Callable[[str], float]) -> None:
    for value in label_values:
        gauge.labels(value).set_function(partial(read, value))
