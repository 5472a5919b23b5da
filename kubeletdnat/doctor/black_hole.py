"""Do full-size packets pass? A handshake's are small, so it cannot tell.

The same TLS hello goes over two connections, one of them with small segments. A kubelet or a webhook answers
with its certificates, so both directions are tried. If only small segments pass, a hop drops the others.
"""

import fcntl
import select
import socket
import ssl
import termios
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from chains.addresses import SOCKET_FAMILY, Destination
from chains.ruleset import HEADER_BYTES
from kubeletdnat.doctor.evidence import Evidence
from kubeletdnat.doctor.findings import Finding, broken, first_of, sample
from kubeletdnat.observe.dial import TIMEOUT
from kubeletdnat.plan.calls import Call
from kubeletdnat.plan.fixed import WIREGUARD_OVERHEAD

_MOST_TRIED = 20
_SMALL_MTU, _USUAL_MTUS = 576, (1400, 1360, 1280, 1200, 1100, 1000, 800)
# After so long without a byte, an answer counts as whole.
_QUIET = 0.1
# Two answers differ a little in length, as their signatures do.
_SLACK = 64


class _Exchange(NamedTuple):
    is_acknowledged: bool
    received: int


def check(evidence: Evidence, reached: Iterable[Call]) -> Finding | None:
    calls = sample(list(dict.fromkeys(call.direct for call in reached if call.through)), _MOST_TRIED)
    with ThreadPoolExecutor(_MOST_TRIED) as threads:
        found = zip(calls, threads.map(_largest_packet, (call.destination for call in calls)), strict=True)
        narrow = sorted(((mtu, call) for call, mtu in found if mtu), key=lambda each: each[0])
    if not narrow:
        return None
    details = [
        f"an MTU black hole on the way to {call.node or call.destination}: "
        f"packets of {mtu} bytes pass, and full-size ones are lost"
        for mtu, call in narrow
    ]
    mtu, _ = narrow[0]
    if evidence.config.wireguard:
        flag = f"both ends --path-mtu {mtu + WIREGUARD_OVERHEAD}"
    else:
        flag = f"the gateway --path-mtu {mtu}"
    return broken(first_of(details), f"Give {flag}, or have the narrow hop's ICMP errors let through.")


def _largest_packet(to: Destination) -> int | None:
    """The largest usual size that passes, if the full size does not."""
    small = _exchange(to, _SMALL_MTU)
    if not (small and small.is_acknowledged):
        return None

    def stalls(mtu: int | None) -> bool:
        found = _exchange(to, mtu, enough := small.received - _SLACK)
        return bool(found and not (found.is_acknowledged and found.received >= enough))

    if not stalls(None):
        return None
    # Once more beside the others, so that a moment's loss is not taken for a black hole.
    with ThreadPoolExecutor(1 + len(_USUAL_MTUS)) as threads:
        again, *stalled = threads.map(stalls, (None, *_USUAL_MTUS))
    passing = [mtu for mtu, is_stalled in zip(_USUAL_MTUS, stalled, strict=True) if not is_stalled]
    return max(passing, default=_SMALL_MTU) if again else None


def _exchange(to: Destination, mtu: int | None, enough: int | None = None) -> _Exchange | None:
    """Reads until it has `enough`, or else until the answer pauses. None if the connection fails."""
    family = to.address.version
    with suppress(OSError), socket.socket(SOCKET_FAMILY[family]) as connection:
        connection.settimeout(TIMEOUT)
        if mtu:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, mtu - HEADER_BYTES[family])
        began = time.monotonic()
        connection.connect((str(to.address), to.port))
        heard_at = time.monotonic()
        quiet, deadline, received = _QUIET + 3 * (heard_at - began), heard_at + TIMEOUT, 0
        connection.sendall(_hello())
        while (now := time.monotonic()) < deadline:
            if select.select([connection], [], [], 0.01)[0]:
                if not (piece := connection.recv(65536)):
                    return _Exchange(True, max(received, enough or 0))  # all that it sent has come
                received, heard_at = received + len(piece), now
            is_whole = now - heard_at > quiet if enough is None else received >= enough
            if is_whole and _is_acknowledged(connection):
                break
        return _Exchange(_is_acknowledged(connection), received)
    return None


def _is_acknowledged(connection: socket.socket) -> bool:
    return not any(fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4)))


@cache
def _hello() -> bytes:
    """Longer than a packet, by the protocols that it offers. The handshake goes no further."""
    context, outgoing = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.check_hostname = False
    context.set_alpn_protocols(["http/1.1", *(letter * 250 for letter in "abcdef")])
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing).do_handshake()
    return outgoing.read()
