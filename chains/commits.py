"""Telling, without reading any rules, whether somebody else has touched ours in nf_tables.

The kernel announces each object of a transaction, and then the new generation number. We count the
transactions that name something of ours. If there are more than we made, the others were not ours.
"""

import contextlib
import errno
import socket
import struct
from collections.abc import Iterable, Iterator

from chains.errors import KernelError, UnavailableError

_NETLINK_NETFILTER = 12
_SO_RCVBUFFORCE = 33
_GROUP_NFTABLES = 1 << (7 - 1)
_ERROR = 2
_NEW_TABLE, _DELETE_TABLE, _NEW_GENERATION, _GET_GENERATION = (10 << 8 | n for n in (0, 2, 15, 16))
_HEADER = struct.Struct("=IH")  # length and type
_GENERATION = struct.Struct("!24xI")  # past the netlink, nfnetlink and attribute headers
_BUFFER_BYTES = 1 << 20
_MOST_DATAGRAMS = 4096

NEEDS_NET_ADMIN = "run as uid 0 with the NET_ADMIN capability"


def _open() -> socket.socket:
    try:
        return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER)
    except OSError as error:
        raise UnavailableError(f"the kernel has no nfnetlink: {error.strerror}") from error


def generation(over: socket.socket | None = None) -> int:
    """The number that each nf_tables transaction in this namespace advances by one."""
    with contextlib.nullcontext(over) if over else _open() as channel:
        channel.send(struct.pack("=IHHII4x", 20, _GET_GENERATION, 1, 0, 0))
        reply = channel.recv(4096)
    if _HEADER.unpack_from(reply)[1] != _ERROR:
        return int(_GENERATION.unpack_from(reply)[0])
    if -struct.unpack_from("=i", reply, 16)[0] == errno.EPERM:
        raise KernelError(f"not permitted to use netfilter: {NEEDS_NET_ADMIN}")
    raise UnavailableError("the kernel has no nf_tables")


def _table_attribute(name: str) -> bytes:
    """The table's name is attribute 1 in every kind of message."""
    return struct.pack("=HH", 4 + len(name) + 1, 1) + name.encode() + b"\0"


def _messages(datagram: bytes) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while offset + _HEADER.size <= len(datagram):
        length, kind = _HEADER.unpack_from(datagram, offset)
        yield kind, datagram[offset : offset + length]
        offset += max(16, (length + 3) & ~3)


class CommitWitness:
    """Watches `tables`. In a table that we share, only what mentions one of `words` is ours."""

    def __init__(self, tables: Iterable[str], words: Iterable[str] = ("",)) -> None:
        self._tables = [_table_attribute(table) for table in tables]
        self._words = [word.encode() for word in words]
        # Kept open: closing a netfilter socket can wait for the kernel to free old rules.
        self._queries = _open()
        self._events = _open()
        self._events.setblocking(False)
        try:
            self._events.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER_BYTES)
        except PermissionError:
            self._events.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
        self._events.bind((0, _GROUP_NFTABLES))
        self._generation = generation(self._queries)
        self._own_commits = 0
        self._concerns_us = False  # the transaction that is being announced
        self._touched = False

    def fileno(self) -> int:
        return self._events.fileno()

    def close(self) -> None:
        self._events.close()
        self._queries.close()

    def wrote(self) -> None:
        """We have just committed one transaction."""
        self._own_commits += 1

    def touched(self) -> bool:
        """Whether anybody else has, since `trust`."""
        self._catch_up()
        return self._touched

    def trust(self) -> None:
        """We are about to read the rules, so all that happened until now is accounted for."""
        self._catch_up()
        self._touched = False

    def _catch_up(self) -> None:
        since = self._generation
        commits = self._count_commits()
        if commits is None:
            # Announcements were lost, so any commit may have concerned us.
            self._generation = generation(self._queries)
            self._concerns_us = False
            commits = (self._generation - since) % 2**32
        self._touched |= commits > self._own_commits
        self._own_commits = 0

    def _count_commits(self) -> int | None:
        commits, complete = 0, True
        for _ in range(_MOST_DATAGRAMS):
            try:
                datagram = self._events.recv(65536)
            except BlockingIOError:
                return commits if complete else None
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                complete = False
                continue
            if _HEADER.unpack_from(datagram)[1] == _NEW_GENERATION:
                (self._generation,) = _GENERATION.unpack_from(datagram)
                commits += self._concerns_us
                self._concerns_us = False
            elif not self._concerns_us and self._names_our_table(datagram):
                self._concerns_us = any(self._is_ours(*message) for message in _messages(datagram))
        return None

    def _names_our_table(self, data: bytes) -> bool:
        return any(table in data for table in self._tables)

    def _is_ours(self, kind: int, message: bytes) -> bool:
        return self._names_our_table(message) and (
            kind in (_NEW_TABLE, _DELETE_TABLE) or any(word in message for word in self._words)
        )
