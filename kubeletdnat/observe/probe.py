"""Connecting to every kubelet now and then, at a gentle pace."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator

from chains.conntrack import Conntrack
from chains.errors import KernelError
from kubeletdnat.host.netlink import Netlink
from kubeletdnat.observe.dial import Attempt, Call, Result, Verdict

CONNECTS_PER_SECOND = 20
# Long enough for one lost SYN.
TIMEOUT = 2.5

log = logging.getLogger(__name__)


def probe_all(calls: Iterable[Call], netlink: Netlink, conntrack: Conntrack) -> Iterator[tuple[Call, Result]]:
    """Attempts overlap, so that dead nodes do not slow the pass."""
    under_way: deque[tuple[Attempt, float]] = deque()
    for call in calls:
        under_way.append((Attempt(call), time.monotonic() + TIMEOUT))
        time.sleep(1 / CONNECTS_PER_SECOND)
        while under_way and (under_way[0][0].wait(0) or under_way[0][1] < time.monotonic()):
            attempt, _ = under_way.popleft()
            yield attempt.call, attempt.finish(netlink, conntrack)
    for attempt, deadline in under_way:
        attempt.wait(deadline - time.monotonic())
        yield attempt.call, attempt.finish(netlink, conntrack)


class Probe:
    def __init__(
        self,
        period: float,
        calls: Callable[[], Iterable[Call]],
        publish: Callable[[Counter[Verdict]], None],
        alive: Callable[[float], None],
    ) -> None:
        self._period, self._calls, self._publish, self._alive = period, calls, publish, alive
        self._verdicts: dict[str, Verdict] = {}

    def run(self) -> None:
        netlink, conntrack = Netlink(), Conntrack()
        complaint = ""
        while True:
            began = time.monotonic()
            try:
                self._pass(netlink, conntrack)
                complaint = ""
            except KernelError as error:
                if complaint != str(error):
                    log.warning("the probe failed", extra={"fields": {"error": str(error)}})
                complaint = str(error)
            self._alive(self._period + 60)
            time.sleep(max(1 / CONNECTS_PER_SECOND, began + self._period - time.monotonic()))

    def _pass(self, netlink: Netlink, conntrack: Conntrack) -> None:
        results: dict[str, Result] = {}
        for call, result in probe_all(self._calls(), netlink, conntrack):
            self._alive(60)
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
        self._publish(Counter(self._verdicts.values()))
