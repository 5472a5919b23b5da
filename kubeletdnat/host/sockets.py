"""This host's TCP connections: listing them as `ss` does, and resetting them as `ss --kill` does."""

import contextlib
import errno
import logging
import socket
import struct
from collections.abc import Iterable, Iterator
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple

from chains.addresses import Destination
from chains.netlink import NetlinkRefusalError, Socket, decode
from kubeletdnat.host import sysctls

_NETLINK_SOCK_DIAG = 4
_LIST, _DESTROY = 20, 21
_ESTABLISHED, _CONNECTING, _LISTENING = 1 << 1, 1 << 2, 1 << 10
_CLOSED = errno.ENOENT, errno.ESTALE
_REQUEST = struct.Struct("=BBBxI48s")  # family, protocol, extensions, states and the socket's identity
_IDENTITY = slice(4, 52)  # in a reply
_ENDS = struct.Struct("!HH16s16s")  # an identity opens with the near and far ports, and then the addresses
_ATTRIBUTES, _INFO = 72, 2  # where they begin in a reply, and the one that holds tcp_info
# Milliseconds since data was sent and since it was received, and the bytes and segments received.
_TCP_INFO = struct.Struct("=44xI4xI72xQ4xI")
_RECENT_MILLISECONDS = 1000

log = logging.getLogger(__name__)


class Stream(NamedTuple):
    near: Destination
    far: Destination
    name: bytes  # as a request names it
    awaits_answer: bool  # it has just opened or sent something, and has heard nothing since
    segments_heard: int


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


def _sockets(states: int) -> Iterator[Stream]:
    with contextlib.suppress(OSError, NetlinkRefusalError), Socket(_NETLINK_SOCK_DIAG) as channel:
        for family in (socket.AF_INET, socket.AF_INET6):
            for reply in channel.dump("list sockets", _LIST, _request(family, states=states)):
                identity = reply[_IDENTITY]
                near_port, far_port, near, far = _ENDS.unpack_from(identity)
                ends = _end(family, near, near_port), _end(family, far, far_port)
                yield Stream(*ends, _request(family, identity), *_activity(reply))


def reset(doomed: Iterable[Stream], what: str = "the connections of a moved address") -> None:
    """For those that would only hang. A failure holds up nothing."""
    if not (names := [stream.name for stream in doomed]):
        return
    try:
        with Socket(_NETLINK_SOCK_DIAG) as channel:
            count = channel.change("destroy a socket", _DESTROY, 0, names, _CLOSED)
    except (OSError, NetlinkRefusalError) as error:
        log.warning(f"cannot reset {what}", extra={"fields": {"error": str(error)}})
    else:
        if count:
            log.info(f"reset {what}", extra={"fields": {"count": count}})


def _activity(reply: bytes) -> tuple[bool, int]:
    info = decode(reply, _ATTRIBUTES).get(_INFO, b"").ljust(_TCP_INFO.size, b"\0")
    sent_ago, received_ago, received, segments = _TCP_INFO.unpack_from(info)
    return bool(sent_ago < _RECENT_MILLISECONDS and (sent_ago < received_ago or not received)), segments


def _request(family: int, identity: bytes = b"", states: int = _ESTABLISHED) -> bytes:
    return _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << _INFO - 1, states, identity)


def _end(family: int, packed: bytes, port: int) -> Destination:
    if family == socket.AF_INET:
        return Destination(IPv4Address(packed[:4]), port)
    address = IPv6Address(packed)
    return Destination(address.ipv4_mapped or address, port)  # an IPv6 socket can hold an IPv4 connection
