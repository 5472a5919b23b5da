"""This host's TCP connections: listing them as `ss` does, and resetting them as `ss --kill` does."""

import errno
import logging
import socket
import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple, Self

from chains.addresses import Destination
from chains.netlink import NetlinkRefusalError, Socket, decode
from chains.ruleset import TRIAL_MARK
from kubeletdnat.errors import FailureLog
from kubeletdnat.host import sysctls

_NETLINK_SOCK_DIAG = 4
_LIST, _DESTROY = 20, 21
_ESTABLISHED, _CONNECTING, _LISTENING = 1 << 1, 1 << 2, 1 << 10
_CLOSED = errno.ENOENT, errno.ESTALE
_REQUEST = struct.Struct("=BBBxI48s")  # family, protocol, extensions, states and the socket's identity
_IDENTITY = slice(4, 52)  # in a reply
_ENDS = struct.Struct("!HH16s16s")  # an identity opens with the near and far ports, and then the addresses
_ATTRIBUTES, _INFO, _MARK = 72, 2, 15  # where they begin in a reply, and two of them
_OF_A_TRIAL = struct.pack("=I", TRIAL_MARK)
_TCP_INFO = struct.Struct("=2xBB20xI16xI4xII68xQ4xII4xI44xQQ")
# Six seconds of retransmits, or two keepalives.
_RETRANSMITS_OF_A_HANG, _PROBES_OF_A_HANG = 5, 2
_LONGEST_ACK = 500  # milliseconds

log = logging.getLogger(__name__)
_listings = FailureLog("cannot list connections, so dead ones are left to time out")


class Stream(NamedTuple):
    near: Destination
    far: Destination
    name: bytes  # as a request names it
    written: int  # bytes
    received: int
    segments_heard: int
    data_segments: int  # among those
    sent_ago: int  # milliseconds, of data
    received_ago: int
    is_asking: bool  # it has just opened or sent something, and has heard nothing since
    is_stuck: bool  # the other end has long acknowledged nothing


def streams() -> Iterator[Stream]:
    """The established ones, whichever container of the pod has them, if the kernel will tell."""
    return _sockets(_ESTABLISHED)


def connects() -> Iterator[Stream]:
    """Those whose SYN has had no answer."""
    return _sockets(_CONNECTING)


def dialled() -> Iterator[Stream]:
    """Those that were opened from here, and not accepted."""
    own = sysctls.local_ports()
    served = {listener.near.port for listener in _sockets(_LISTENING)}
    return (each for each in streams() if each.near.port in own and each.near.port not in served)


def reset(doomed: Iterable[Stream], what: str = "the connections of a moved address") -> None:
    """For those that would only hang."""
    if streams := list(doomed):
        with Sockets() as kernel:
            kernel.reset(streams, what)


class Sockets:
    """For a look and a reset that must follow each other closely. A failure holds up nothing."""

    def __enter__(self) -> Self:
        self._channel: Socket | None = None
        self._counts: Counter[str] = Counter()
        return self

    def __exit__(self, *_: object) -> None:
        if self._channel:
            self._channel.close()
        for what, count in (+self._counts).items():
            log.info(f"reset {what}", extra={"fields": {"count": count}})

    def look_up(self, stream: Stream) -> Stream | None:
        """As it is now, if it is still there."""
        try:
            reply = self._kernel().get("list sockets", _LIST, stream.name, _CLOSED)
        except (OSError, NetlinkRefusalError) as error:
            _listings.failed(error)
            return None
        return _stream(stream.near, stream.far, stream.name, decode(reply, _ATTRIBUTES)) if reply else None

    def reset(self, doomed: list[Stream], what: str) -> None:
        names = [stream.name for stream in doomed]
        try:
            self._counts[what] += self._kernel().change("destroy a socket", _DESTROY, 0, names, _CLOSED)
        except (OSError, NetlinkRefusalError) as error:
            log.warning(f"cannot reset {what}", extra={"fields": {"error": str(error)}})

    def _kernel(self) -> Socket:
        self._channel = self._channel or Socket(_NETLINK_SOCK_DIAG)
        return self._channel


def _sockets(states: int) -> Iterator[Stream]:
    try:
        with Socket(_NETLINK_SOCK_DIAG) as channel:
            for family in (socket.AF_INET, socket.AF_INET6):
                for reply in channel.dump("list sockets", _LIST, _request(family, states=states)):
                    identity, attributes = reply[_IDENTITY], decode(reply, _ATTRIBUTES)
                    if attributes.get(_MARK) == _OF_A_TRIAL:  # nobody's connection
                        continue
                    near_port, far_port, near, far = _ENDS.unpack_from(identity)
                    ends = _end(family, near, near_port), _end(family, far, far_port)
                    yield _stream(*ends, _request(family, identity), attributes)
    except (OSError, NetlinkRefusalError) as error:
        _listings.failed(error)


def _stream(near: Destination, far: Destination, name: bytes, attributes: dict[int, bytes]) -> Stream:
    info = attributes.get(_INFO, b"").ljust(_TCP_INFO.size, b"\0")
    (
        retransmits,
        probes,
        unacknowledged,
        *ages,
        received,
        segments,
        unsent,
        data_segments,
        sent,
        sent_again,
    ) = _TCP_INFO.unpack_from(info)
    sent_ago, received_ago, acknowledged_ago = ages
    # The kernel's clock ticks too seldom to order an answer and the next request. Its acknowledgement tells.
    is_tie_asking = sent_ago == received_ago and 0 < received_ago - acknowledged_ago < _LONGEST_ACK
    is_asking = bool(sent_ago < received_ago or is_tie_asking or unacknowledged or not received)
    is_stuck = retransmits >= _RETRANSMITS_OF_A_HANG or probes >= _PROBES_OF_A_HANG
    counts = sent - sent_again + unsent, received, segments, data_segments
    return Stream(near, far, name, *counts, sent_ago, received_ago, is_asking, is_stuck)


def _request(family: int, identity: bytes = b"", states: int = _ESTABLISHED) -> bytes:
    return _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << _INFO - 1, states, identity)


def _end(family: int, packed: bytes, port: int) -> Destination:
    if family == socket.AF_INET:
        return Destination(IPv4Address(packed[:4]), port)
    address = IPv6Address(packed)
    return Destination(address.ipv4_mapped or address, port)  # an IPv6 socket can hold an IPv4 connection
