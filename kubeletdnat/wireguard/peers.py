"""Which peers to write, so that the interface's match the plan's and the others are not touched."""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from chains.addresses import Destination, is_within
from chains.errors import KernelError
from kubeletdnat.config import Config
from kubeletdnat.host import sockets
from kubeletdnat.plan import mapping
from kubeletdnat.plan.desired import Desired
from kubeletdnat.plan.gateways import InUse
from kubeletdnat.plan.topology import Peer
from kubeletdnat.wireguard import wg
from kubeletdnat.wireguard.device import Device
from kubeletdnat.wireguard.streams import Handover, Move

_Before = Mapping[str, Peer | wg.LivePeer | None]


class PeerDiff(NamedTuple):
    write: list[wg.Setting]
    remove: list[str]

    def __bool__(self) -> bool:
        return bool(self.write or self.remove)

    def apply(self, interface: str) -> None:
        wg.remove_peers(interface, self.remove)
        wg.set_peers(interface, self.write)


class Written(NamedTuple):
    diff: PeerDiff
    is_repair: bool = False  # it went beyond the plan's changes
    resume_at: float = math.inf


class Peers:
    def __init__(self, config: Config, device: Device) -> None:
        self.live: Mapping[str, wg.LivePeer] = {}  # as last read
        self.gateway: str | None = None  # the one in use, as last read or written
        self._config, self._device = config, device
        self._unwritten: dict[str, Peer | None] = {}  # each changed peer, as it was when we last wrote
        self._has_written = False
        self._departures, self._handover = Departures(), Handover()

    def note(self, changed: Mapping[str, Peer | None]) -> None:
        for key, before in changed.items():
            self._unwritten.setdefault(key, before)

    def find_gateway(self) -> InUse:
        """An earlier process may have left one in use. No node has a whole access network."""
        with contextlib.suppress(KernelError):  # the step `link` will say why
            for key, peer in self._device.peers().items():
                if not peer.allowed.isdisjoint(self._config.access_networks):
                    self.gateway = key
                    return InUse(key, bool(peer.handshake))
        return InUse(None)

    def diff(self, desired: Desired) -> PeerDiff:
        self.live = self._device.peers()
        return from_device(self.live, desired.peers, time.time(), is_first_look=not self._has_written)

    def write(self, desired: Desired, *, reads_first: bool) -> Written:
        now, gateways, planned = time.monotonic(), desired.gateways, self._unwritten
        # Streams change hands only where there is a gateway. Those that are open before the write surely do.
        move = Move(desired, self._as_written(desired)) if self.gateway and planned else None
        streams = list(sockets.streams()) if move else []
        is_patient = gateways.is_handover and gateways.in_use != self.gateway and not reads_first
        if move and is_patient and (later := self._handover.postponed_until(move, streams, now)):
            return Written(PeerDiff([], []), resume_at=later)
        if desired.refused and gateways.in_use != self.gateway:
            # Begun before the refusal, they keep an access address that may lead elsewhere after the move.
            waiting = (each for each in sockets.connects() if each.far in desired.refused)
            sockets.reset(waiting, "the connects to a refused node")
        diff = self._write(desired, reads_first=reads_first)
        if move:
            sockets.reset(move.broken(streams))
            self._handover.moved(move.broken(sockets.streams()), time.monotonic())
        self._unwritten, self._has_written, self.gateway = {}, True, gateways.in_use
        is_repair = not {*(setting.key for setting in diff.write), *diff.remove} <= planned.keys()
        return Written(diff, is_repair, self._handover.reset_stragglers(now))

    def _as_written(self, desired: Desired) -> _Before:
        return self._unwritten if self._has_written else dict.fromkeys(desired.peers) | self._device.peers()

    def _write(self, desired: Desired, *, reads_first: bool) -> PeerDiff:
        diff, planned = from_changes(self._unwritten, desired.peers), self._unwritten
        if reads_first:
            found = self.diff(desired)
            # That a known peer has announced a new endpoint is news that the interface cannot tell us.
            moved = [setting for setting in diff.write if setting.endpoint and planned[setting.key]]
            diff = PeerDiff(
                list({setting.key: setting for setting in found.write + moved}.values()), found.remove
            )
        # The new gateway takes its prefixes from the old one, so that they are never nobody's.
        diff.write.sort(key=lambda setting: setting.key != desired.gateways.in_use)
        before = self.live if reads_first else planned
        # First, so that the reset still has a way to the other end.
        if stranded := set(_stranded(desired, self._config, diff, before)):
            sockets.reset(stream for stream in sockets.streams() if stream.far in stranded)
        self._with_learned_endpoints(desired.frame.interface, diff, before).apply(desired.frame.interface)
        return diff

    def _with_learned_endpoints(self, interface: str, diff: PeerDiff, before: _Before) -> PeerDiff:
        now, departures = time.monotonic(), self._departures
        if gone := {key: peer for key in diff.remove if (peer := self._unwritten.get(key))}:
            departures.note(gone, wg.endpoints(interface, gone), now)
        write = [
            departures.redirect(one, now) if one.endpoint or not before.get(one.key) else one
            for one in diff.write
        ]
        return PeerDiff(write, diff.remove)


def _stranded(desired: Desired, config: Config, diff: PeerDiff, before: _Before) -> Iterator[Destination]:
    """A connection keeps its first translation, so it is lost when its node loses that access address."""
    for key, allowed, _ in diff.write:
        for prefix in old.allowed - allowed if (old := before.get(key)) else ():
            node = desired.nodes.get(desired.peers[key].name)
            if node and is_within(prefix, config.access_networks):
                yield from mapping.dialled(node.addressing, prefix.version, config)


class _Departure(NamedTuple):
    announced: Destination | None
    learned: Destination
    time: float


class Departures:
    """Where removed peers were calling from.

    A peer behind NAT does not know that we removed it, and does not call again while its session lasts.
    If it returns sooner, we must call it, and at the endpoint that WireGuard had learned.
    """

    def __init__(self) -> None:
        self._by_key: dict[str, _Departure] = {}

    def note(self, gone: Mapping[str, Peer], learned: Mapping[str, Destination], now: float) -> None:
        self._by_key = {key: one for key, one in self._by_key.items() if now - one.time < wg.SESSION_SECONDS}
        for key, endpoint in learned.items():
            if endpoint != gone[key].endpoint:
                self._by_key[key] = _Departure(gone[key].endpoint, endpoint, now)

    def redirect(self, setting: wg.Setting, now: float) -> wg.Setting:
        """For a peer that is new or has a new endpoint. One that announces another place has moved."""
        one = self._by_key.get(setting.key)
        if one and now - one.time < wg.SESSION_SECONDS and setting.endpoint in (None, one.announced):
            return setting._replace(endpoint=one.learned)
        return setting


def from_changes(before: Mapping[str, Peer | None], peers: Mapping[str, Peer]) -> PeerDiff:
    """`before` holds what each changed peer was when we last wrote."""
    diff = PeerDiff([], [])
    for key, old in before.items():
        if new := peers.get(key):
            moved = old is None or old.endpoint != new.endpoint
            if old is None or moved or old.allowed != new.allowed:
                diff.write.append(wg.Setting(key, new.allowed, new.endpoint if moved else None))
        elif old:
            diff.remove.append(key)
    return diff


def from_device(
    live: Mapping[str, wg.LivePeer], peers: Mapping[str, Peer], now: float, *, is_first_look: bool
) -> PeerDiff:
    # A preshared key that the other side lacks stops every handshake, so that peer starts afresh.
    diff = PeerDiff([], [key for key, found in live.items() if key not in peers or found.has_preshared_key])
    for key, peer in peers.items():
        found = live.get(key)
        if found is None or found.has_preshared_key:
            diff.write.append(wg.Setting(key, peer.allowed, peer.endpoint))
            continue
        is_lost = peer.endpoint not in (None, found.endpoint) and not _has_roamed(found, now, is_first_look)
        if is_lost or found.allowed != peer.allowed or found.keepalive != wg.KEEPALIVE_SECONDS:
            diff.write.append(wg.Setting(key, peer.allowed, peer.endpoint if is_lost else None))
    return diff


def _has_roamed(found: wg.LivePeer, now: float, is_first_look: bool) -> bool:
    """An endpoint that WireGuard learned is better than the announced one, for as long as it works."""
    if found.endpoint is None:
        return False
    if not found.handshake:
        return not is_first_look  # the announcement may have changed while we were down
    return wg.handshake_state(found, now) == "fresh"
