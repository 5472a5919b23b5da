"""Tracked connections. A connection keeps the translation that its first packet got, right or wrong."""

import errno
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ipaddress import ip_address
from typing import Any, NamedTuple

from pyroute2.netlink.exceptions import NetlinkError
from pyroute2.netlink.nfnetlink.nfctsocket import NFCTAttrTuple, NFCTSocket

from chains.addresses import ANY_PORT, SOCKET_FAMILY, Destination
from chains.errors import KernelError

_SEEN_REPLY = 1 << 1


class Connection(NamedTuple):
    dialled: Destination
    sent_to: Destination  # after DNAT
    sent_from: Destination  # after masquerading


class Conntrack:
    """For one thread. The sockets stay open, since closing one can wait for the kernel to free old rules."""

    def __init__(self) -> None:
        self._tables: dict[int, Any] = {}

    def forget_unanswered(self, family: int, is_stale: Callable[[Connection], bool]) -> int:
        """Delete the stale entries that have seen no reply, so that a retransmit is translated afresh.

        Answered ones stay: deleting one would stall a stream that works. Returns how many went.
        """
        with self._table(family) as table:
            return sum(
                _delete(table, family, entry)
                for entry in list(table.dump(status=0, status_mask=_SEEN_REPLY))
                # Before Linux 5.15 the kernel ignores the filter.
                if not entry.get_attr("CTA_STATUS") & _SEEN_REPLY and is_stale(_connection(family, entry))
            )

    def look_up(self, source: Destination, dialled: Destination) -> Connection | None:
        """What became of this TCP connection. None if it is not tracked."""
        family = dialled.address.version
        original = NFCTAttrTuple(
            family=SOCKET_FAMILY[family],
            proto=socket.IPPROTO_TCP,
            saddr=str(source.address),
            sport=source.port,
            daddr=str(dialled.address),
            dport=dialled.port,
        )
        with self._table(family) as table:
            try:
                return _connection(family, table.entry("get", tuple_orig=original)[0])
            except NetlinkError as error:
                if error.code != errno.ENOENT:
                    raise
        return None

    def close(self) -> None:
        while self._tables:
            self._tables.popitem()[1].close()

    @contextmanager
    def _table(self, family: int) -> Iterator[Any]:
        try:
            if family not in self._tables:
                self._tables[family] = NFCTSocket(nfgen_family=SOCKET_FAMILY[family])
            yield self._tables[family]
        except (NetlinkError, OSError) as error:
            self.close()  # half a dump may be left in the socket
            raise KernelError(f"cannot use the conntrack table: {error}") from error


def _tuple(family: int, entry: Any, direction: str) -> Any:
    return NFCTAttrTuple.from_netlink(SOCKET_FAMILY[family], entry.get_attr(f"CTA_TUPLE_{direction}"))


def _connection(family: int, entry: Any) -> Connection:
    original, reply = _tuple(family, entry, "ORIG"), _tuple(family, entry, "REPLY")
    ends = [(original.daddr, original.dport), (reply.saddr, reply.sport), (reply.daddr, reply.dport)]
    return Connection(*(Destination(ip_address(address), port or ANY_PORT) for address, port in ends))


def _delete(table: Any, family: int, entry: Any) -> bool:
    try:
        # With the id, a newer connection between the same ports is safe.
        table.entry(
            "del",
            tuple_orig=_tuple(family, entry, "ORIG"),
            zone=entry.get_attr("CTA_ZONE"),
            id=entry.get_attr("CTA_ID"),
        )
    except NetlinkError as error:
        # It has expired meanwhile, or is of a protocol whose entries cannot be named.
        if error.code in (errno.ENOENT, errno.EINVAL):
            return False
        raise
    return True
