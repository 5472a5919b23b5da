"""Tracked connections. A connection keeps the translation that its first packet got, right or wrong."""

import errno
import socket
import struct
from collections.abc import Callable, Iterable, Iterator
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple

from chains import nfnetlink
from chains.addresses import ANY_PORT, SOCKET_FAMILY, Address, Destination
from chains.netlink import ATTRIBUTE, NESTED, Socket, attribute, decode
from chains.nfnetlink import FAMILY

USE = "use the conntrack table"
NEW, GET, DELETE, _GET_STATS = (1 << 8 | number for number in (0, 1, 2, 5))
_ENTRIES = 1
ORIGINAL, REPLY, STATUS, _ID, _ZONE, _FILTER, _STATUS_MASK = 1, 2, 3, 12, 18, 25, 26
SEEN_REPLY = 1 << 1
_UNANSWERED = attribute(STATUS, bytes(4)) + attribute(_STATUS_MASK, SEEN_REPLY.to_bytes(4))
_BY_DESTINATION = attribute(NESTED | _FILTER, attribute(1, struct.pack("=I", 1 << 1)))
# For each filter the kernel walks all of the machine's buckets, in one call of some 10 ms that nothing can
# interrupt. So a second filter pays only where it spares us many entries, and more than a few never do.
_ENTRIES_PER_FILTER, _MOST_FILTERS = 10_000, 4

# An entry opens with its original tuple and then its reply tuple. The kernel lays each out as two addresses,
# the protocol, and the ports if there are any.
_ADDRESS_BYTES = {4: 4, 6: 16}
_TUPLE = {family: struct.Struct(f"!12x{size}s4x{size}s12x4sH6xH") for family, size in _ADDRESS_BYTES.items()}
_HAS_PORTS = ATTRIBUTE.pack(6, 2)


class Connection(NamedTuple):
    dialled: Destination
    sent_to: Destination  # after DNAT
    sent_from: Destination  # after masquerading


class Suspects(NamedTuple):
    """The entries that are worth a closer look. The rest are passed over undecoded."""

    dialled: Iterable[Address]
    translated: bool = False  # also any that DNAT has sent to another address


class Conntrack:
    """For one thread. The sockets stay open, since closing one can wait for the kernel to free old rules."""

    def __init__(self) -> None:
        self._queries: Socket | None = None
        self._for_dumps: list[Socket] = []  # those that no sweep is reading

    def sweep(
        self, family: int, is_stale: Callable[[Connection], bool], suspects: Suspects | None = None
    ) -> Iterator[int]:
        """Delete the stale entries that have seen no reply, so that a retransmit is translated afresh.

        Answered ones stay: deleting one would stall a stream that works. Yields how many went,
        a few hundred entries at a time, and the caller may pause after each count.
        """
        if not (count := self._count()):
            return  # a dump would walk every bucket all the same
        dialled = {each.packed for each in suspects.dialled if each.version == family} if suspects else set()
        is_narrow = suspects is not None and not suspects.translated
        filters = [b""]
        # Some kernels invert a filter's comparison of IPv6 addresses.
        most_filters = min(_MOST_FILTERS, 1 + count // _ENTRIES_PER_FILTER) if family == 4 else 0
        if is_narrow and len(dialled) <= most_filters:
            filters = [_BY_DESTINATION + _tuple(ORIGINAL, attribute(2, address)) for address in dialled]
        for wanted in filters:
            # An old kernel ignores filters, so nothing below relies on them.
            for entries in self._dump(family, _UNANSWERED + wanted):
                yield sum(
                    self._forget(family, entry)
                    for entry in (_sift(family, entries, dialled, is_narrow) if suspects else entries)
                    if is_stale(_connection(family, entry))
                )

    def look_up(self, source: Destination, dialled: Destination) -> Connection | None:
        """What became of this TCP connection. None if it is not tracked."""
        family, original = dialled.address.version, tuple_of(ORIGINAL, socket.IPPROTO_TCP, source, dialled)
        entry = self._kernel().get(USE, GET, body(family, original), [errno.ENOENT])
        return _connection(family, entry) if entry else None

    def close(self) -> None:
        for channel in filter(None, [self._queries, *self._for_dumps]):
            channel.close()
        self._queries, self._for_dumps = None, []

    def _kernel(self) -> Socket:
        self._queries = self._queries or nfnetlink.open_socket()
        return self._queries

    def _count(self) -> int:
        """Of this namespace's entries. It is 0 only if the kernel says so."""
        stats = self._kernel().get(USE, _GET_STATS, body(4, b""), [])
        return int.from_bytes(decode(stats, FAMILY.size)[_ENTRIES]) if stats else 1

    def _forget(self, family: int, entry: bytes) -> bool:
        name = name_of(family, decode(entry, FAMILY.size))
        # It may have expired meanwhile, or be of a protocol whose entries cannot be named.
        gone = errno.ENOENT, errno.EINVAL
        # The dump is older than our last pause, and a reply may have come since.
        current = self._kernel().get(USE, GET, name, gone)
        if not current or decode(current, FAMILY.size)[STATUS][-1] & SEEN_REPLY:
            return False
        return bool(self._kernel().change(USE, DELETE, 0, [name], gone))

    def _dump(self, family: int, filters: bytes) -> Iterator[list[bytes]]:
        channel = self._for_dumps.pop() if self._for_dumps else nfnetlink.open_socket()
        try:
            yield from channel.dump_in_parts(USE, GET, body(family, filters))
        except BaseException:
            channel.close()  # quicker than reading the rest of a huge table
            raise
        self._for_dumps.append(channel)


def body(family: int, attributes: bytes) -> bytes:
    return FAMILY.pack(SOCKET_FAMILY[family]) + attributes


def tuple_of(kind: int, protocol: int, source: Destination, destination: Destination) -> bytes:
    first = 1 if source.address.version == 4 else 3
    addresses = attribute(first, source.address.packed) + attribute(first + 1, destination.address.packed)
    ports = attribute(2, source.port.to_bytes(2)) + attribute(3, destination.port.to_bytes(2))
    return _tuple(kind, addresses, attribute(1, bytes([protocol])) + ports)


def name_of(family: int, entry: dict[int, bytes]) -> bytes:
    """With the id, a newer connection between the same ports is safe."""
    more = b"".join([attribute(kind, entry[kind]) for kind in (_ZONE, _ID) if kind in entry])
    return body(family, attribute(NESTED | ORIGINAL, entry[ORIGINAL]) + more)


def sent_to(family: int, entry: bytes) -> bytes:
    """The packed address, after DNAT."""
    return bytes(_TUPLE[family].unpack_from(entry, _reply_offset(entry))[0])


def _tuple(kind: int, addresses: bytes, protocol: bytes = b"") -> bytes:
    parts = attribute(NESTED | 1, addresses) + (attribute(NESTED | 2, protocol) if protocol else b"")
    return attribute(NESTED | kind, parts)


def _reply_offset(entry: bytes) -> int:
    return FAMILY.size + int(ATTRIBUTE.unpack_from(entry, FAMILY.size)[0])


def _sift(family: int, entries: list[bytes], dialled: set[bytes], is_narrow: bool) -> Iterator[bytes]:
    size = _ADDRESS_BYTES[family]
    where = slice(FAMILY.size + 16 + size, FAMILY.size + 16 + 2 * size)
    for entry in entries:
        address = entry[where]
        if address in dialled or not (is_narrow or entry.startswith(address, _reply_offset(entry) + 12)):
            yield entry


def _connection(family: int, entry: bytes) -> Connection:
    typed = IPv4Address if family == 4 else IPv6Address
    _, dialled, follows, _, port = _TUPLE[family].unpack_from(entry, FAMILY.size)
    to, sent_from, _, to_port, from_port = _TUPLE[family].unpack_from(entry, _reply_offset(entry))
    if follows != _HAS_PORTS:
        port = to_port = from_port = ANY_PORT
    return Connection(
        Destination(typed(dialled), port),
        Destination(typed(to), to_port),
        Destination(typed(sent_from), from_port),
    )
