"""The connections that a move of allowed IPs breaks. A gateway masquerades, so no other can take them on."""

import math
from collections.abc import Iterable, Mapping
from contextlib import closing
from functools import cached_property

from chains.addresses import host_network
from chains.conntrack import Conntrack
from kubeletdnat.host import sockets
from kubeletdnat.host.sockets import Stream
from kubeletdnat.plan.desired import Desired
from kubeletdnat.plan.longest_prefix import Prefixes
from kubeletdnat.plan.topology import Peer
from kubeletdnat.wireguard.wg import LivePeer

# A gateway that is leaving still works, so we move between two requests if such a moment comes soon.
_LONGEST_WAIT, _LOOK_PERIOD = 2.0, 0.01
# One that opens just as we move may be on either gateway. It has this long to hear from the new one.
_GRACE = 1.0


class Move:
    """Tells the connections whose peer changes."""

    def __init__(self, desired: Desired, before: Mapping[str, Peer | LivePeer | None]) -> None:
        """`before` holds what each changed peer was."""
        self._desired, self._before = desired, before
        after = {key: desired.peers.get(key) for key in before}
        self._changed = _owners(before), _owners(after)

    @cached_property
    def _all(self) -> tuple[Prefixes[str], Prefixes[str]]:
        """Only on demand, since it costs as much as the fleet."""
        return _owners({**self._desired.peers, **self._before}), _owners(self._desired.peers)

    def broken(self, streams: Iterable[Stream]) -> list[Stream]:
        with closing(Conntrack()) as conntrack:
            return [stream for stream in streams if self._breaks(stream, conntrack)]

    def _breaks(self, stream: Stream, conntrack: Conntrack) -> bool:
        near, far, desired = stream.near, stream.far, self._desired
        to = desired.translations.get(far) or desired.frame.remap(far) or far.address
        # It may have opened before its node was refused.
        if far in desired.refused and (older := conntrack.look_up(near, far)):
            to = older.sent_to.address
        host = host_network(to)
        if not any(owners.holding(host) for owners in self._changed):
            return False
        old, new = (owners.holding(host) for owners in self._all)
        if old in (None, new):
            return False
        # A seed pod that has called us may have an address that we would have mapped.
        tracked = conntrack.look_up(near, far)
        return tracked is not None and tracked.sent_from.address in desired.link.addresses


def _owners(peers: Mapping[str, Peer | LivePeer | None]) -> Prefixes[str]:
    return Prefixes({prefix: key for key, peer in peers.items() if peer for prefix in peer.allowed})


class Handover:
    """The timing of a move: the wait for a gateway that still works, and the streams that open meanwhile."""

    def __init__(self) -> None:
        self._deadline = math.inf
        self._stragglers: list[tuple[float, list[Stream]]] = []

    def postponed_until(self, move: Move, streams: list[Stream], now: float) -> float | None:
        self._deadline = min(self._deadline, now + _LONGEST_WAIT)
        if now < self._deadline and move.broken(stream for stream in streams if stream.awaits_answer):
            return now + _LOOK_PERIOD
        return None

    def moved(self, stragglers: list[Stream], now: float) -> None:
        self._deadline = math.inf
        self._stragglers += [(now + _GRACE, stragglers)] if stragglers else []

    def reset_stragglers(self, now: float) -> float:
        """Returns when the next are due."""
        while self._stragglers and self._stragglers[0][0] <= now:
            heard = {stream.name: stream.segments_heard for stream in self._stragglers.pop(0)[1]}
            sockets.reset(each for each in sockets.streams() if heard.get(each.name) == each.segments_heard)
        return self._stragglers[0][0] if self._stragglers else math.inf
