"""The step that forgets connects which began under the wrong rules, however many entries others have."""

import math
import time
from collections.abc import Iterator
from functools import partial

from chains.addresses import Destination, Network
from chains.conntrack import Connection, Conntrack, Suspects
from chains.ruleset import Changes, OutboundFrame
from kubeletdnat.plan.desired import Desired
from kubeletdnat.plan.gateways import Lane
from kubeletdnat.sync.outcomes import Outcome, Scope

# A stale entry matters at the next retransmit, a second away. Until then, writes can share one sweep.
_DELAY = 0.05
# After a change of lane, a connect on the old one may yet be answered.
_DELAY_FOR_A_LANE = 0.4
# A sweep goes in slices. Between them come other steps, and other writers who wait for the lock.
_SLICE, _PAUSE = 0.02, 0.006
# After a sweep we rest, so that frequent writes do not fill a core with sweeps.
_REST_FACTOR, _LONGEST_REST = 9, 3.0


class Sweeper:
    _desired: Desired  # the latest, since the plan may change between two slices

    def __init__(self, networks: tuple[Network, ...]) -> None:
        """`networks` are those that we translate into or out of, or did before this start."""
        self._networks = networks
        self._conntrack = Conntrack()
        # What the next sweep is for, and when it begins if that is settled.
        self._changed: set[Destination] = set()
        self._scope = Scope.CHANGES
        self._begins: float | None = None
        self._sweep: Iterator[int] | None = None
        self._spent = self._rest_until = 0.0
        self._lane = Lane.ZERO

    def note(self, changes: Changes) -> None:
        self._changed.update(changes)

    def sweep(self, desired: Desired, scope: Scope) -> Outcome:
        now, cpu = time.monotonic(), time.thread_time()
        self._desired, self._scope = desired, max(scope, self._scope)
        if not self._sweep:
            lane, self._lane = self._lane, desired.gateways.choice.lane
            earliest = (
                now if scope == Scope.PATH else now + (_DELAY if lane == self._lane else _DELAY_FOR_A_LANE)
            )
            self._begins = self._begins or max(self._rest_until, earliest)
            if now < self._begins and self._rest_until:  # the first has nothing to share
                return Outcome(resume_at=self._begins)
        sweep, self._sweep, forgotten = self._sweep or self._entries(desired), None, 0
        for count in sweep:
            forgotten += count
            if time.monotonic() > now + _SLICE:
                self._sweep, self._spent = sweep, self._spent + time.thread_time() - cpu
                return Outcome(forgotten=forgotten, resume_at=time.monotonic() + _PAUSE)
        rest = min(_LONGEST_REST, _REST_FACTOR * (self._spent + time.thread_time() - cpu))
        self._spent, self._rest_until, self._begins = 0.0, time.monotonic() + rest, None
        has_more = self._changed or self._scope != Scope.CHANGES
        return Outcome(forgotten=forgotten, resume_at=self._rest_until if has_more else math.inf)

    def _entries(self, desired: Desired) -> Iterator[int]:
        """Yields how many were forgotten, a few hundred entries at a time."""
        changed, scope, self._changed, self._scope = self._changed, self._scope, set(), Scope.CHANGES
        is_wide = scope != Scope.CHANGES
        try:
            for family in desired.frame.families:
                dialled = (key.address for key in (desired.translations if is_wide else changed))
                # A connect to a remote network can be to any address.
                suspects = (
                    None if is_wide and desired.frame.remapped else Suspects(dialled, translated=is_wide)
                )
                yield from self._conntrack.sweep(family, partial(self._is_stale, scope), suspects)
        except Exception:
            self._scope = max(scope, self._scope)
            raise

    def _is_stale(self, scope: Scope, connection: Connection) -> bool:
        desired = self._desired
        dialled, sent_to, frame = connection.dialled, connection.sent_to.address, desired.frame
        is_outbound = isinstance(frame, OutboundFrame)
        key = dialled if is_outbound else Destination(dialled.address)
        if wanted := desired.translations.get(key) or frame.remap(dialled):
            return sent_to != wanted or scope == Scope.PATH
        in_the_tunnel = sent_to if is_outbound else dialled.address
        return sent_to != dialled.address and any(in_the_tunnel in network for network in self._networks)
