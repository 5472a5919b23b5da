"""Whether we are ready, and whether any loop is stuck."""

import logging
import math
import time
from collections.abc import Callable

# By calling it, a loop promises to call it again within so many seconds.
Pulse = Callable[[float], None]
_OK = 200, "ok\n"

log = logging.getLogger(__name__)


class Health:
    def __init__(self, ready_timeout: float = 0) -> None:
        """After `ready_timeout`, unless that is 0, we are ready even with no good round."""
        self._patience = ready_timeout or math.inf
        self._ready_at = time.monotonic() + self._patience
        self._is_ready = self._is_held = False
        self._deadlines: dict[str, float] = {}

    def readyz(self) -> tuple[int, str]:
        """Once ready, we stay so: an unready sidecar takes its API server out of service."""
        if not self._is_ready and self._ready_at <= time.monotonic():
            log.warning("ready with no good round, because of --ready-timeout")
            self.turn_ready()
        if self._is_ready:
            return _OK
        return (
            503,
            "no tunnel yet, while another pod may have one\n" if self._is_held else "no good round yet\n",
        )

    def turn_ready(self) -> None:
        self._is_ready = True

    def hold(self, seconds: float) -> None:
        """We know better than the timeout, for this long."""
        self._is_held, self._ready_at = True, time.monotonic() + seconds + self._patience

    def pulse(self, loop: str) -> Pulse:
        return lambda seconds: self._deadlines.update({loop: time.monotonic() + seconds})

    def healthz(self) -> tuple[int, str]:
        now, deadlines = time.monotonic(), sorted(self._deadlines.copy().items())
        stuck = ", ".join(f"the {loop} loop is stuck" for loop, deadline in deadlines if deadline < now)
        return (503, f"{stuck}\n") if stuck else _OK
