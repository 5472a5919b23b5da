"""Letting in a gateway whose clock has stepped back.

WireGuard takes a handshake for a replay unless it is later than the last from that peer. It forgets that
time only with the peer.
"""

import logging
import math

from kubeletdnat.plan.desired import Desired
from kubeletdnat.plan.topology import NOWHERE
from kubeletdnat.wireguard import wg

# A peer that gets our checks acknowledges them within ten seconds, so after this its session is of no use.
_SILENCE = 12.0

log = logging.getLogger(__name__)


class Replays:
    def __init__(self, interface: str) -> None:
        self._interface = interface
        self._quiet: dict[
            str, tuple[int, float]
        ] = {}  # of each silent gateway: bytes received, and since when

    def tend(self, desired: Desired, now: float) -> float:
        """Returns when to look again."""
        silent = desired.gateways.health.silent & desired.peers.keys()
        received, before = wg.received(self._interface) if silent else {}, self._quiet
        self._quiet = {
            key: before[key] if key in before and before[key][0] == count else (count, now)
            for key in silent
            for count in [received.get(key, 0)]
        }
        if due := {key for key, (count, since) in self._quiet.items() if count and now - since >= _SILENCE}:
            endpoints = wg.endpoints(self._interface, due)
            peers = [desired.peers[key] for key in sorted(due)]
            settings = [
                wg.Setting(peer.key, peer.allowed, endpoints.get(peer.key, NOWHERE)) for peer in peers
            ]
            wg.replace_peers(self._interface, settings)
            log.info(
                "forgot the handshakes of silent gateways",
                extra={"fields": {"gateways": [peer.name for peer in peers]}},
            )
        return now + _SILENCE / 2 if silent else math.inf
