"""Whether one gateway answers. No I/O. It counts checks and not time, so our own stall blames nobody."""

import math
from enum import IntEnum, auto

from kubeletdnat.wireguard import timers

_LAST_ANSWERS = 2**64 - 1


class State(IntEnum):
    """README.md has what follows from each."""

    NEW = auto()
    ANSWERING = auto()
    LATE = auto()
    SILENT = auto()
    GONE = auto()


class Remedy(IntEnum):
    """What lets a silent gateway find us again."""

    # A balancer may have moved its flow, while our packets still reach it and tell it that all is well.
    STOP_SENDING = auto()
    # Its clock may have stepped back. WireGuard takes its handshakes for replays until we remove the peer.
    FORGET = auto()


class Vitals:
    def __init__(self, *, is_patient: bool) -> None:
        self.state = State.NEW
        self.is_silent = False  # the verdict that we publish. Only an answer ends it
        self.round_trip: float | None = None  # smoothed
        self.heard_at, self.check_at, self.count_at = -math.inf, 0.0, math.inf
        self._is_patient = is_patient
        self._doubt = self._pause = 0.0  # the time that its unanswered checks were given, and the last one
        self._last_trip = 0.0
        self._sent = self._answered = 0  # serial numbers
        self._gaps = 0  # a bit for each of the last answers, set if a check before it was lost
        self._count: tuple[int, float] | None = None  # its bytes, and when we read them
        self._is_hushed = False

    @property
    def is_prompt(self) -> bool:
        """It answers right now, which also shows that our own side works."""
        return self.state == State.ANSWERING and self._doubt <= 1.5 * (timers.QUICK_PERIOD + self._trip)

    @property
    def can_be_tried(self) -> bool:
        """Behind a deep queue, a kubelet's answer would come too late to count."""
        return self.state == State.ANSWERING and self._last_trip < timers.LONGEST_TRIAL_TRIP

    @property
    def is_in_doubt(self) -> bool:
        return self._doubt > 0 and self.state < State.SILENT

    @property
    def losses(self) -> int:
        return self._gaps.bit_count()

    @property
    def _trip(self) -> float:
        """The smoothed one stays long for a while after checks were held up."""
        return min(self.round_trip or 0.0, 2 * self._last_trip)

    def check(self, now: float) -> int:
        """Returns the new check's serial number."""
        late, silent = self._limits()
        before, self._doubt = self._doubt, self._doubt + self._pause
        if not self.is_silent and (before < late <= self._doubt or before < silent <= self._doubt):
            self.count_at = now  # a deep queue may hold up our checks, and only the bytes tell
        if self._doubt >= late:
            self.state = max(self.state, State.LATE)
        if self._doubt >= silent and self.is_silent:
            self.state = State.GONE if self._doubt >= timers.GONE else State.SILENT
        if self._doubt >= silent:
            self._pause = timers.CHECK_PERIOD
        elif self._is_awaited:
            self._pause = timers.FIRST_PERIOD
        else:
            on_its_way = max(0.0, self._trip - self._doubt)
            self._pause = min(timers.QUICK_PERIOD + on_its_way, timers.CHECK_PERIOD)
        self.check_at, self._sent = now + self._pause, self._sent + 1
        return self._sent

    def hurry(self, now: float) -> None:
        """So that its answers tell whether another's silence is our own fault."""
        if not self._pause:
            self.check_at = now

    def hear(self, serial: int, seconds: float, now: float) -> None:
        if serial > self._answered:
            is_gap = self.state == State.ANSWERING and serial > self._answered + 1
            self._gaps, self._answered = (self._gaps << 1 | is_gap) & _LAST_ANSWERS, serial
        self.round_trip = (7 * self._trip + seconds) / 8 if self.round_trip else seconds
        self.heard_at, self._last_trip = now, seconds
        self.state, self.is_silent, self._doubt, self._pause = State.ANSWERING, False, 0.0, 0.0
        self.count_at, self._count, self._is_hushed = math.inf, None, False
        # In step with the others, so that we wake once for all.
        self.check_at = (now // timers.CHECK_PERIOD + 1) * timers.CHECK_PERIOD

    def reprieve(self, now: float) -> None:
        """It gets a new chance, since the fault may have been ours."""
        self._doubt = min(self._doubt, self._limits()[0] - timers.LATE - 2 * self._trip)
        self.state, self.check_at, self._pause = State.NEW, now, 0.0

    def count(self, count: int | None, now: float) -> Remedy | None:
        """Take in the bytes that WireGuard has had from it, if it says."""
        before, then = self._count or (count or 0, -math.inf)
        received = before if count is None else count
        self._count, self.count_at = self._count if count is None else (count, now), math.inf
        if received - before > timers.BYTES_PER_SECOND_OF_LIFE * max(now - then, timers.SILENT - timers.LATE):
            self.round_trip = None  # at once, and not by degrees
            self.hear(self._sent, timers.LONGEST_ANSWER, now)
            return None
        if self._doubt < self._limits()[1]:
            self.count_at = now + timers.STILL if self.is_silent else math.inf
            return None
        is_still = self.is_silent and 0 < before == count
        remedy = (Remedy.FORGET if self._is_hushed else Remedy.STOP_SENDING) if is_still else None
        self.state, self.is_silent, self._is_hushed = max(self.state, State.SILENT), True, is_still
        # With no byte at all it has never called, or has been forgotten.
        pause = timers.USELESS_SESSION if is_still else timers.STILL
        self.count_at = now + (pause if received else timers.IDLE_COUNT_PERIOD)
        return remedy

    @property
    def _is_awaited(self) -> bool:
        return self._is_patient and self.round_trip is None

    def _limits(self) -> tuple[float, float]:
        """The doubt at which it is late, and silent."""
        if self._is_awaited:
            return timers.FIRST_LATE, timers.FIRST_SILENT
        return timers.LATE + 2 * self._trip, timers.SILENT + 2 * self._trip
