"""Where sources leave observations for the loop. What arrives during a write merges into the next."""

import math
import os
import threading
import time
from collections.abc import Iterable, Mapping
from typing import TypeVar

from kubeletdnat.controller.pacing import BurstGauge
from kubeletdnat.plan.observations import Observations

T = TypeVar("T")


class Inbox:
    def __init__(self, awaited: Iterable[type]) -> None:
        """Nothing is due until each of the `awaited` kinds has been listed whole."""
        # Readable when the loop should look.
        self.descriptor = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._lock = threading.Lock()
        self._observations = Observations()
        self._since = math.inf  # when the oldest of them arrived
        self._burst = BurstGauge()
        self._awaited = set(awaited)

    def put(self, kind: type[T], changes: Mapping[str, T | None]) -> None:
        now = time.monotonic()
        with self._lock:
            if not (changes or kind in self._awaited):
                return
            # While the loop holds a burst back it has its own alarm, and need not wake for each event.
            must_wake = self._since == math.inf or kind in self._awaited
            self._awaited.discard(kind)
            self._observations.add(kind, changes)
            self._since = min(now, self._since)
            self._burst.count(now)
        if must_wake:
            self.wake()

    def due(self) -> float:
        """When to take them."""
        with self._lock:
            if self._awaited or self._since == math.inf:
                return math.inf
            return self._burst.release_time(self._since)

    def take(self) -> tuple[Observations, float]:
        """With the time at which the oldest arrived."""
        with self._lock:
            taken = self._observations, self._since
            self._observations, self._since = Observations(), math.inf
        return taken

    def wake(self) -> None:
        os.eventfd_write(self.descriptor, 1)

    def acknowledge(self) -> None:
        os.eventfd_read(self.descriptor)
