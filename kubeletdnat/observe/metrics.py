"""Our metrics. Every label has a fixed set of values, so the series do not grow with the fleet.

Here are those that count what has happened. A test holds docs/reference.md to this file and to gauges.py.
"""

import logging
import threading
import time
from collections.abc import Iterable

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

from kubeletdnat.config import Config
from kubeletdnat.observe.gauges import Gauges
from kubeletdnat.sync.outcomes import Step
from kubeletdnat.sync.status import Status

# Dashboards made for Kubermatic's controller select by this.
_CONTROLLER = "kkp-kubeletdnat-controller"
_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_WRITING = tuple(
    step for step in Step if step not in (Step.DRIFT_CHECK, Step.FLOWS, Step.CONNTRACK, Step.STREAMS)
)
_REPAIRING = tuple(step for step in _WRITING if step != Step.NODE_ROUTES)
_FAILING = (*Step, "list", "watch", "announce", "events", "relay", "install")
_REST_PER_SECOND_OF_WORK = 20

log = logging.getLogger(__name__)


class Metrics:
    def __init__(self, config: Config, status: Status) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry, self.gauges = CollectorRegistry(), Gauges(config, status)
        ProcessCollector(registry=self.registry)
        self.registry.register(self.gauges)
        self._observed_at: float | None = None  # the oldest event that is not yet in the kernel
        self._rendering, self._page = threading.Lock(), (200, "")
        self._rendered_at = self._rested_at = 0.0

        self._duration = self._histogram("kubeletdnat_sync_duration_seconds", "Time taken by a round.")
        self._latency = self._histogram(
            "kubeletdnat_event_to_kernel_seconds", "From a Node's change to its rules' commit."
        )
        self._writes = self._by_step("writes", "Writes to the kernel.", _WRITING)
        self._failures = self._by_step("failures", "Failed steps.", _FAILING)
        self._repairs = self._by_step("drift_repairs", "Repairs of what somebody else changed.", _REPAIRING)
        self._forgotten = self._counter("kubeletdnat_conntrack_deletions", "Stale conntrack entries deleted.")

        stem = "controller_runtime_reconcile"
        self._reconciles = self._counter(stem, "Rounds, by result.", "controller", "result")
        for result in ("success", "error", "requeue", "requeue_after"):
            self._reconciles.labels(_CONTROLLER, result)
        errors = self._counter(f"{stem}_errors", "Rounds in which a step failed.", "controller")
        self._reconcile_errors = errors.labels(_CONTROLLER)
        times = self._histogram(f"{stem}_time_seconds", "Time taken by a round.", "controller")
        self._reconcile_time = times.labels(_CONTROLLER)

    def failed(self, step: str) -> None:
        self._failures.labels(step).inc()

    def touch_api(self) -> None:
        self.gauges.api_heard_at = time.time()

    def observed(self, at: float) -> None:
        self._observed_at = self._observed_at or at

    def record(self, status: Status, seconds: float) -> None:
        self.gauges.status, outcomes = status, status.outcomes
        if outcomes and not status.failures:
            self.gauges.synced_at = time.time()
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
            self._reconcile_time.observe(seconds)
            self._reconciles.labels(_CONTROLLER, "error" if has_failed else "success").inc()
            self._reconcile_errors.inc(has_failed)

    def page(self) -> tuple[int, str]:
        """All who wait share the next rendering, so a flood does not make a queue for Prometheus."""
        asked_at = time.monotonic()
        with self._rendering:
            if self._rendered_at < asked_at:
                time.sleep(max(0.0, self._rested_at - time.monotonic()))
                began = time.thread_time()
                try:
                    self._page = 200, prometheus_client.generate_latest(self.registry).decode()
                except Exception:
                    log.exception("cannot render the metrics")
                    self._page = 500, "see the log\n"
                self._rendered_at = time.monotonic()
                self._rested_at = self._rendered_at + (time.thread_time() - began) * _REST_PER_SECOND_OF_WORK
            return self._page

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
