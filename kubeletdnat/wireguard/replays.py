"""Letting in a gateway whose clock has stepped back.

WireGuard takes a handshake for a replay unless it is later than the last from that peer. It forgets that
time only with the peer.
"""

import logging
import math
from typing import NamedTuple

from kubeletdnat.plan.desired import Desired
from kubeletdnat.plan.topology import NOWHERE
from kubeletdnat.wireguard import wg

# A peer that gets our checks acknowledges them within ten seconds, so after this its session is of no use.
_SILENCE = 12.0
_FIRST_LOOK = 3.0

log = logging.getLogger(__name__)


class _Quiet(NamedTuple):
    received: int  # bytes, at the last look
    look_at: float


class Replays:
    def __init__(self, interface: str) -> None:
        self._interface = interface
        self._quiet: dict[str, _Quiet] = {}  # by the key of each silent gateway

    def tend(self, desired: Desired, now: float) -> float:
        """Returns when to look again. The first look is late, so that no tool delays a failover."""
        silent = desired.gateways.health.silent & desired.peers.keys()
        self._quiet = {key: self._quiet.get(key, _Quiet(0, now + _FIRST_LOOK)) for key in silent}
        looked_at = [key for key, quiet in self._quiet.items() if quiet.look_at <= now]
        received, due = wg.received(self._interface) if looked_at else {}, set()
        for key in looked_at:
            if 0 < (count := received.get(key, 0)) == self._quiet[key].received:
                due.add(key)
            self._quiet[key] = _Quiet(count, now + _SILENCE)
        if due:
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
        return min((quiet.look_at for quiet in self._quiet.values()), default=math.inf)
