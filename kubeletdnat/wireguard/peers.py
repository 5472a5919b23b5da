"""Which peers to write, so that the interface's match the plan's and the others are not touched."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import NamedTuple

from chains.addresses import Destination, is_within
from kubeletdnat.config import Config
from kubeletdnat.host import sockets
from kubeletdnat.plan import mapping
from kubeletdnat.plan.desired import Desired
from kubeletdnat.plan.frozen_map import FrozenMap
from kubeletdnat.plan.gateways import LANE_1_IS_OPEN
from kubeletdnat.plan.topology import Peer, PeerKind
from kubeletdnat.wireguard import wg
from kubeletdnat.wireguard.device import Device
from kubeletdnat.wireguard.streams import Before, Streams


class PeerDiff(NamedTuple):
    write: list[wg.Setting]
    remove: list[str]

    def __bool__(self) -> bool:
        return bool(self.write or self.remove)

    def apply(self, interface: str) -> None:
        wg.remove_peers(interface, self.remove)
        wg.set_peers(interface, self.write)


class Written(NamedTuple):
    peers: int = 0
    removed: int = 0
    is_repair: bool = False  # it went beyond the plan's changes


class Peers:
    def __init__(self, config: Config, device: Device, streams: Streams) -> None:
        self.live: Mapping[str, wg.LivePeer] = {}  # as last read
        self.written: FrozenMap[str, Peer] = FrozenMap()
        self.has_written = False
        self._config, self._device, self._streams = config, device, streams
        self._changed: set[str] = set()
        self._gateways: set[str] = set()  # as written
        self._departures, self._untold = Departures(), Written()

    def note(self, keys: Iterable[str]) -> None:
        self._changed.update(keys)

    def diff(self, desired: Desired) -> PeerDiff:
        self.live = self._device.peers()
        return from_device(self.live, desired.peers, time.time(), is_first_look=not self.has_written)

    def write(self, desired: Desired, *, reads_first: bool) -> None:
        self._write(desired, self._changed, reads_first=reads_first)
        self._changed, self.has_written = set(), True

    def write_gateways(self, desired: Desired) -> None:
        """Other peers wait for their rules."""
        self._write(desired, set(), reads_first=False)

    def take_written(self) -> Written:
        """Since the last call."""
        written, self._untold = self._untold, Written()
        return written

    def _write(self, desired: Desired, keys: set[str], *, reads_first: bool) -> None:
        keys = keys | self._gateways | {each.key for each in desired.gateways.known}
        planned = {key: old for key in keys if (old := self.written.get(key)) != desired.peers.get(key)}
        diff = from_changes(planned, desired.peers)
        if reads_first:
            found = self.diff(desired)
            # That a known peer has announced a new endpoint is news that the interface cannot tell us.
            moved = [setting for setting in diff.write if setting.endpoint and planned[setting.key]]
            diff = PeerDiff(list({each.key: each for each in found.write + moved}.values()), found.remove)
        before: Before = self.live if reads_first else planned
        # Who gains a prefix takes it from its holder, so that it is never nobody's.
        diff.write.sort(key=lambda each: bool((old := before.get(each.key)) and each.allowed <= old.allowed))
        # First, so that the reset still has a way to the other end.
        if stranded := set(_stranded(desired, self._config, diff, before)):
            sockets.reset(stream for stream in sockets.streams() if stream.far in stranded)
        changed = planned if self.has_written else {**dict.fromkeys(desired.peers), **self.live}
        with (
            self._streams.moving(desired, changed) if self._moves_streams(desired, changed) else nullcontext()
        ):
            self._with_learned_endpoints(diff, before).apply(self._config.interface)
        self.written = self.written.updated({key: desired.peers.get(key) for key in planned})
        self._gateways = {
            key for key in keys if (peer := self.written.get(key)) and peer.kind == PeerKind.GATEWAY
        }
        is_repair = not {*(setting.key for setting in diff.write), *diff.remove} <= planned.keys()
        peers, removed, was_repair = self._untold
        self._untold = Written(peers + len(diff.write), removed + len(diff.remove), was_repair or is_repair)

    def _moves_streams(self, desired: Desired, before: Before) -> bool:
        """They change hands only where there is a gateway."""
        if not (self._gateways or (desired.has_gateway and self._config.role.dials and not self.has_written)):
            return False
        pairs = ((old, desired.peers.get(key)) for key, old in before.items())
        return any(not (old and new) or (old.allowed ^ new.allowed) - {LANE_1_IS_OPEN} for old, new in pairs)

    def _with_learned_endpoints(self, diff: PeerDiff, before: Before) -> PeerDiff:
        now, departures = time.monotonic(), self._departures
        if gone := {key: peer for key in diff.remove if (peer := self.written.get(key))}:
            departures.note(gone, wg.endpoints(self._config.interface, gone), now)
        write = [
            departures.redirect(one, now) if one.endpoint or not before.get(one.key) else one
            for one in diff.write
        ]
        return PeerDiff(write, diff.remove)


def _stranded(desired: Desired, config: Config, diff: PeerDiff, before: Before) -> Iterator[Destination]:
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
