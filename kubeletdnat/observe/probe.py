"""Connecting to every kubelet now and then, at a gentle pace."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from chains.conntrack import Conntrack
from chains.errors import KernelError
from kubeletdnat.errors import FailureLog
from kubeletdnat.observe.dial import CONNECTS_PER_SECOND, Result, Verdict, dial
from kubeletdnat.observe.gauges import Gauges
from kubeletdnat.observe.health import Pulse
from kubeletdnat.plan.calls import Call

# A dead tunnel must show in far less time than a pass or its period may take.
_SPOT_CHECK_PERIOD = 15.0
_MISSES_OF_AN_OUTAGE = 20

log = logging.getLogger(__name__)


def log_change(message: str, before: Verdict | None, result: Result, **about: str) -> None:
    if result.verdict != (before or Verdict.REACHED):
        fields = {**about, "result": result.verdict, "detail": result.detail}
        log.log(logging.INFO if result.is_reached else logging.WARNING, message, extra={"fields": fields})


class Probe:
    """`calls` come in a random order, so that misses in a row say something of the whole fleet."""

    def __init__(
        self, period: float, calls: Callable[[], Iterable[Call]], gauges: Gauges, alive: Pulse
    ) -> None:
        self._period, self._calls, self._alive = period, calls, alive
        self._gauges, self._conntrack = gauges, Conntrack()
        self._verdicts: dict[str, Verdict] = {}

    def run(self) -> None:
        failures, next_pass = FailureLog("the probe failed"), 0.0
        while True:
            try:
                if next_pass <= (began := time.monotonic()):
                    next_pass = began + self._period
                    self._pass()
                elif self._has_path_changed():
                    next_pass = 0.0  # or the counts of nodes would gainsay it for a whole period
                failures.ended()
            except (KernelError, OSError) as error:
                failures.failed(error)
            self._alive(_SPOT_CHECK_PERIOD + 60)
            time.sleep(max(1 / CONNECTS_PER_SECOND, min(_SPOT_CHECK_PERIOD, next_pass - time.monotonic())))

    def _has_path_changed(self) -> bool:
        was_up, calls = self._gauges.is_path_up, islice(self._calls(), _MISSES_OF_AN_OUTAGE)
        any(result.is_reached for _, result in self._dial(calls))
        return was_up != self._gauges.is_path_up

    def _dial(self, calls: Iterable[Call]) -> Iterator[tuple[Call, Result]]:
        """The path is down when so many calls in a row miss, or all that there are."""
        misses = count = 0
        for call, result in dial(calls, self._conntrack):
            self._alive(60)
            count, misses = count + 1, 0 if result.is_reached else misses + 1
            if misses in (0, _MISSES_OF_AN_OUTAGE):
                self._set_path(is_up=not misses)
            yield call, result
        if misses == count:
            self._set_path(is_up=not count)

    def _set_path(self, *, is_up: bool) -> None:
        if is_up and self._gauges.is_path_up is False:
            log.info("nodes answer the probe again")
        elif not is_up and self._gauges.is_path_up is not False:
            log.error("no node answers the probe")
        self._gauges.is_path_up = is_up

    def _pass(self) -> None:
        results: dict[str, Result] = {}
        for call, result in self._dial(self._calls()):
            # A node counts as reached only if it is in every family.
            if call.node not in results or results[call.node].is_reached:
                results[call.node] = result
        for name, result in results.items():
            log_change("probe result changed", self._verdicts.get(name), result, node=name)
        self._verdicts = {name: result.verdict for name, result in results.items()}
        self._gauges.nodes = Counter(self._verdicts.values())
