"""Our metrics. Every label has a fixed set of values, so the series do not grow with the fleet."""

import platform
import time
from collections import Counter as Tally
from collections.abc import Mapping
from functools import partial

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from kubeletdnat import __version__
from kubeletdnat.agenda import Step
from kubeletdnat.host import wg
from kubeletdnat.observe.dial import Verdict
from kubeletdnat.observe.journal import link_state
from kubeletdnat.plan.problems import Reason
from kubeletdnat.sync import Report, Sync

# Dashboards made for Kubermatic's controller select by this.
_CONTROLLER = "kkp-kubeletdnat-controller"
_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_API_STEPS = ("list", "watch", "announce")
_REPAIRS = (Step.LINK, Step.ROUTES, Step.RULES, Step.PEERS, Step.FORWARDING, Step.LEFTOVERS)


class Metrics:
    def __init__(self, sync: Sync) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._sync, config = sync, sync.plan.config
        self.api_contact = 0.0

        self._gauge(
            "build_info", "The version, in labels.", version=__version__, python=platform.python_version()
        ).set(1)
        self._gauge(
            "backend_info", "The backend and role, in labels.", backend=sync.backend.name, role=config.role
        ).set(1)
        self._rules = self._gauge("rules", "Translations in the kernel.")
        self._last_sync = self._gauge(
            "last_sync_timestamp_seconds", "When the kernel was last known to be right."
        )
        contact = self._gauge("last_api_contact_timestamp_seconds", "When the API server last answered.")
        contact.set_function(lambda: self.api_contact)
        link = self._gauge("vpn_interface_up", "Whether the VPN interface is up and has a carrier.")
        link.set_function(lambda: link_state(sync.routes.link) == "up")
        refused = self._gauge("routes_refused", "Routes left out because they would cut a lifeline.")
        refused.set_function(lambda: len(sync.refused_routes))

        nodes = Gauge(
            "kubeletdnat_nodes",
            "Nodes, programmed or by their first problem.",
            ["state"],
            registry=self.registry,
        )
        troubled = sync.plan.troubled
        nodes.labels("programmed").set_function(
            lambda: len(sync.plan.nodes) - sum(troubled[reason] for reason in Reason)
        )
        for reason in Reason:
            nodes.labels(reason).set_function(partial(troubled.__getitem__, reason))

        self._duration = self._histogram("kubeletdnat_sync_duration_seconds", "Time taken by a round.")
        self._latency = self._histogram(
            "kubeletdnat_event_to_kernel_seconds", "From a Node's change to its rules' commit."
        )
        self._writes = self._by_step(
            "writes",
            "Writes to the kernel.",
            *(step for step in Step if step not in (Step.DRIFT_CHECK, Step.CONNTRACK)),
        )
        self._failures = self._by_step("failures", "Failed steps.", *Step, *_API_STEPS)
        self._repairs = self._by_step("drift_repairs", "Repairs of what somebody else changed.", *_REPAIRS)
        self._forgotten = Counter(
            "kubeletdnat_conntrack_deletions", "Stale conntrack entries deleted.", registry=self.registry
        )

        self._describe_reconciles()
        if config.probe_period:
            self._describe_probe()
        if config.wireguard:
            self._describe_peers()

    def failed(self, step: str) -> None:
        self._failures.labels(step).inc()

    def touch_api(self) -> None:
        self.api_contact = time.time()

    def record(self, report: Report, seconds: float, news_at: float | None) -> None:
        """`news_at` is when the oldest event that the round dealt with arrived."""
        if not self._sync.agenda.failing:
            self._last_sync.set_to_current_time()
        if Step.RULES not in self._sync.agenda.failing:
            self._rules.set(len(self._sync.plan.translations))
        self._forgotten.inc(report.forgotten)
        for counter, steps in (
            (self._writes, report.wrote),
            (self._repairs, report.repaired),
            (self._failures, report.failures),
        ):
            for step in steps:
                counter.labels(step).inc()
        if report.rules_written_at and news_at:
            self._latency.observe(report.rules_written_at - news_at)
        if report.wrote or report.failures or report.compared:
            self._duration.observe(seconds)
            self._reconcile_time.observe(seconds)
            self._reconciles.labels(_CONTROLLER, "error" if report.failures else "success").inc()
            self._reconcile_errors.inc(bool(report.failures))

    def record_probe(self, verdicts: Mapping[Verdict, int]) -> None:
        self._reachable.set(verdicts.get(Verdict.REACHED, 0))
        for verdict in set(Verdict) - {Verdict.REACHED}:
            self._unreachable.labels(verdict).set(verdicts.get(verdict, 0))

    def _describe_reconciles(self) -> None:
        stem, label = "controller_runtime_reconcile", ["controller"]
        self._reconciles = Counter(stem, "Rounds, by result.", [*label, "result"], registry=self.registry)
        for result in ("success", "error", "requeue", "requeue_after"):
            self._reconciles.labels(_CONTROLLER, result)
        errors = Counter(f"{stem}_errors", "Rounds in which a step failed.", label, registry=self.registry)
        self._reconcile_errors = errors.labels(_CONTROLLER)
        self._reconcile_time = self._histogram(
            f"{stem}_time_seconds", "Time taken by a round.", *label
        ).labels(_CONTROLLER)

    def _describe_probe(self) -> None:
        self._reachable = self._gauge(
            "nodes_reachable", "Nodes whose kubelet the probe reached by the right path."
        )
        text = "Nodes whose kubelet the probe did not reach, and why."
        self._unreachable = Gauge("kubeletdnat_nodes_unreachable", text, ["reason"], registry=self.registry)
        self.record_probe({})

    def _describe_peers(self) -> None:
        def ages() -> list[float]:
            return [time.time() - peer.handshake for peer in self._sync.live_peers.values() if peer.handshake]

        def count(state: str) -> int:
            return Tally(wg.handshake_state(peer, time.time()) for peer in self._sync.live_peers.values())[
                state
            ]

        peers = Gauge(
            "kubeletdnat_peers",
            "WireGuard peers, by their last handshake.",
            ["handshake"],
            registry=self.registry,
        )
        for state in wg.HANDSHAKE_STATES:
            peers.labels(state).set_function(partial(count, state))
        oldest = self._gauge(
            "peer_handshake_age_seconds", "Age of the oldest last handshake among the peers."
        )
        oldest.set_function(lambda: max(ages(), default=0))

    def _gauge(self, name: str, text: str, **labels: str) -> Gauge:
        gauge = Gauge(f"kubeletdnat_{name}", text, list(labels), registry=self.registry)
        return gauge.labels(**labels) if labels else gauge

    def _histogram(self, name: str, text: str, *labels: str) -> Histogram:
        return Histogram(name, text, labels, buckets=_BUCKETS, registry=self.registry)

    def _by_step(self, name: str, text: str, *steps: str) -> Counter:
        counter = Counter(f"kubeletdnat_{name}", text, ["step"], registry=self.registry)
        for step in steps:
            counter.labels(step)
        return counter
