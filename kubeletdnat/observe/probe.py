"""Connecting to every kubelet now and then, at a gentle pace."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from itertools import islice

from chains.conntrack import Conntrack
from chains.errors import KernelError
from kubeletdnat.errors import FailureLog
from kubeletdnat.host.netlink import Netlink
from kubeletdnat.observe.dial import Attempt, Result, Verdict
from kubeletdnat.observe.metrics import Metrics
from kubeletdnat.plan.calls import Call

CONNECTS_PER_SECOND = 20
# A pass over Services must end in seconds. Within `TIMEOUT`, this opens 500 sockets at most.
SERVICE_CONNECTS_PER_SECOND = 200
# Long enough for one lost SYN.
TIMEOUT = 2.5
# A dead tunnel must show in far less time than a pass or its period may take.
_SPOT_CHECK_PERIOD = 15.0
_MISSES_OF_AN_OUTAGE = 20

log = logging.getLogger(__name__)


def probe_all(
    calls: Iterable[Call], netlink: Netlink, conntrack: Conntrack, pace: int = CONNECTS_PER_SECOND
) -> Generator[tuple[Call, Result], None, None]:
    """Attempts overlap, so that dead nodes do not slow the pass."""
    under_way: deque[tuple[Attempt, float]] = deque()
    for call in calls:
        under_way.append((Attempt(call), time.monotonic() + TIMEOUT))
        time.sleep(1 / pace)
        while under_way and (under_way[0][0].wait(0) or under_way[0][1] < time.monotonic()):
            attempt, _ = under_way.popleft()
            yield attempt.call, attempt.finish(netlink, conntrack)
    for attempt, deadline in under_way:
        attempt.wait(deadline - time.monotonic())
        yield attempt.call, attempt.finish(netlink, conntrack)


class Probe:
    """`calls` come in a random order, so that misses in a row say something of the whole fleet."""

    def __init__(
        self,
        period: float,
        calls: Callable[[], Iterable[Call]],
        metrics: Metrics,
        alive: Callable[[float], None],
    ) -> None:
        self._period, self._calls, self._alive = period, calls, alive
        self._metrics = metrics
        self._verdicts: dict[str, Verdict] = {}
        self._is_path_up: bool | None = None

    def run(self) -> None:
        failures, next_pass = FailureLog("the probe failed"), 0.0
        with closing(Netlink()) as netlink, closing(Conntrack()) as conntrack:
            while True:
                try:
                    if next_pass <= (began := time.monotonic()):
                        next_pass = began + self._period
                        self._pass(netlink, conntrack)
                    elif self._has_path_changed(netlink, conntrack):
                        next_pass = 0.0  # or the counts of nodes would gainsay it for a whole period
                    failures.ended()
                except KernelError as error:
                    failures.failed(error)
                self._alive(_SPOT_CHECK_PERIOD + 60)
                time.sleep(
                    max(1 / CONNECTS_PER_SECOND, min(_SPOT_CHECK_PERIOD, next_pass - time.monotonic()))
                )

    def _has_path_changed(self, netlink: Netlink, conntrack: Conntrack) -> bool:
        was_up, calls = self._is_path_up, islice(self._calls(), _MISSES_OF_AN_OUTAGE)
        any(result.verdict == Verdict.REACHED for _, result in self._dial(calls, netlink, conntrack))
        return was_up != self._is_path_up

    def _dial(
        self, calls: Iterable[Call], netlink: Netlink, conntrack: Conntrack
    ) -> Generator[tuple[Call, Result], None, None]:
        """The path is down when so many calls in a row miss, or all that there are."""
        misses = count = 0
        for call, result in probe_all(calls, netlink, conntrack):
            self._alive(60)
            count, misses = count + 1, 0 if result.verdict == Verdict.REACHED else misses + 1
            if misses in (0, _MISSES_OF_AN_OUTAGE):
                self._set_path(is_up=not misses)
            yield call, result
        if misses == count:
            self._set_path(is_up=not count)

    def _set_path(self, *, is_up: bool) -> None:
        if is_up and self._is_path_up is False:
            log.info("nodes answer the probe again")
        elif not is_up and self._is_path_up is not False:
            log.error("no node answers the probe")
        self._is_path_up = is_up
        self._metrics.record_path(is_up)

    def _pass(self, netlink: Netlink, conntrack: Conntrack) -> None:
        results: dict[str, Result] = {}
        for call, result in self._dial(self._calls(), netlink, conntrack):
            # A node counts as reached only if it is in every family.
            if call.node not in results or results[call.node].verdict == Verdict.REACHED:
                results[call.node] = result
        for name, (verdict, detail) in results.items():
            if verdict != self._verdicts.get(name, Verdict.REACHED):
                level = logging.INFO if verdict == Verdict.REACHED else logging.WARNING
                log.log(
                    level,
                    "probe result changed",
                    extra={"fields": {"node": name, "result": verdict, "detail": detail}},
                )
        self._verdicts = {name: result.verdict for name, result in results.items()}
        self._metrics.record_probe(Counter(self._verdicts.values()))
