"""This host's connections through the tunnel. A gateway masquerades, so no other can take one on."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property

from chains.addresses import Address, host_network
from chains.conntrack import Conntrack, Suspects
from chains.errors import KernelError
from kubeletdnat.config import Config
from kubeletdnat.host import sockets
from kubeletdnat.host.sockets import Stream
from kubeletdnat.plan import gateways
from kubeletdnat.plan.desired import Desired
from kubeletdnat.plan.gateways import Lane
from kubeletdnat.plan.longest_prefix import Prefixes
from kubeletdnat.plan.topology import Peer, PeerKind
from kubeletdnat.wireguard.pooled import Pooled
from kubeletdnat.wireguard.steering import Census, Chores
from kubeletdnat.wireguard.wg import LivePeer

# One that opens just as its allowed IPs move may be on either peer. It has this long to hear something.
_GRACE = 1.0
_LONGEST_QUESTION = 1000  # milliseconds

Before = Mapping[str, Peer | LivePeer | None]  # what each changed peer was


class Streams:
    def __init__(self, config: Config) -> None:
        self.pooled = Pooled(config)
        self._lanes = {
            net: lane for lane, nets in zip(Lane, gateways.lanes(config), strict=True) for net in nets
        }
        self._carried, self._conntrack = Prefixes(self._lanes), Conntrack()
        self._sent_to: dict[bytes, Address | None] = {}  # by a stream's name, since it never changes
        self._thinning: Lane | None = None
        self._stragglers: list[tuple[float, list[Stream]]] = []

    @property
    def due(self) -> float:
        return min(self.pooled.due, self._stragglers[0][0]) if self._stragglers else self.pooled.due

    def tend(self, now: float) -> None:
        while self._stragglers and self._stragglers[0][0] <= now:
            heard = {stream.name: stream.segments_heard for stream in self._stragglers.pop(0)[1]}
            sockets.reset(each for each in sockets.streams() if heard.get(each.name) == each.segments_heard)
        if self.pooled.due <= now:
            self.pooled.watch(now)

    def census(self, desired: Desired, chores: Chores, now: float) -> Census:
        agents = _owners({key: peer for key, peer in desired.peers.items() if peer.kind != PeerKind.GATEWAY})
        lanes: dict[Lane, list[Stream]] = defaultdict(list)
        for stream, to in self._crossing(desired, [*sockets.streams(), *sockets.connects()]):
            host = host_network(to)
            if (lane := self._carried.holding(host)) is not None and not agents.holding(host):
                lanes[lane].append(stream)
        if chores.reset is not None:
            sockets.reset(lanes.pop(chores.reset, ()), "the connections of a gateway that is gone")
        if chores.thin_out != self._thinning:
            self._thinning = chores.thin_out
            self.pooled.begin()
        if (lane := chores.thin_out) is not None:
            lanes[lane] = self.pooled.thin_out(lanes[lane], desired, now, is_silent=chores.is_silent)
        every = [(lane, stream) for lane, streams in lanes.items() for stream in streams]
        return Census(
            occupied={lane for lane, _ in every},
            streaming={lane for lane, each in every if not self.pooled.is_at_rest(each, desired)},
            asking={lane for lane, each in every if each.is_asking and each.sent_ago < _LONGEST_QUESTION},
        )

    def reset_refused(self, desired: Desired) -> None:
        """Begun before the refusal, a connect keeps an address that may lead elsewhere after a move."""
        waiting = (each for each in sockets.connects() if each.far in desired.refused)
        sockets.reset(waiting, "the connects to a refused node")
        # So does its conntrack entry, for the next connect from that port.
        suspects = Suspects([each.address for each in desired.refused])
        with suppress(KernelError, OSError):  # the step `conntrack` says why
            for family in desired.frame.families:
                sum(self._conntrack.sweep(family, lambda each: each.dialled in desired.refused, suspects))

    @contextmanager
    def moving(self, desired: Desired, before: Before) -> Iterator[None]:
        """Around a write of the peers. It resets the connections whose peer changes."""
        move = _Move(desired, before)
        doomed = [stream for stream, to in self._crossing(desired, sockets.streams()) if move.breaks(to)]
        yield
        sockets.reset(doomed)
        if late := [stream for stream, to in self._crossing(desired, sockets.streams()) if move.breaks(to)]:
            self._stragglers.append((time.monotonic() + _GRACE, late))

    def _crossing(self, desired: Desired, streams: Iterable[Stream]) -> Iterator[tuple[Stream, Address]]:
        """Those that we have dialled into the tunnel, each with its address there."""
        known, self._sent_to = self._sent_to, {}
        for stream in streams:
            near, far = stream.near, stream.far
            if stream.name in known:
                to = known[stream.name]
            elif far in desired.translations or desired.frame.remap(far) or self._is_carried(far.address):
                # A seed pod that has called us may have an address that we would have mapped.
                tracked = self._conntrack.look_up(near, far)
                is_ours = tracked and tracked.sent_from.address in desired.link.addresses
                to = tracked.sent_to.address if tracked and is_ours else None
            else:
                to = None
            if stream.received or stream.written:  # a connect may yet be translated afresh
                self._sent_to[stream.name] = to
            if to:
                yield stream, to

    def _is_carried(self, address: Address) -> bool:
        return self._carried.holding(host_network(address)) is not None


class _Move:
    def __init__(self, desired: Desired, before: Before) -> None:
        self._desired, self._before = desired, before
        self._changed = _owners(before), _owners({key: desired.peers.get(key) for key in before})

    @cached_property
    def _all(self) -> tuple[Prefixes[str], Prefixes[str]]:
        """Only on demand, since it costs as much as the fleet."""
        return _owners({**self._desired.peers, **self._before}), _owners(self._desired.peers)

    def breaks(self, to: Address) -> bool:
        host = host_network(to)
        if not any(owners.holding(host) for owners in self._changed):
            return False
        old, new = (owners.holding(host) for owners in self._all)
        return old not in (None, new)


def _owners(peers: Before) -> Prefixes[str]:
    return Prefixes({prefix: key for key, peer in peers.items() if peer for prefix in peer.allowed})
