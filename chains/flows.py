"""UDP flows that we translate by making their conntrack entries. No rule is written, and none is read."""

import errno
import socket
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from chains import conntrack, nfnetlink
from chains.addresses import SOCKET_FAMILY, Address, Destination
from chains.conntrack import DELETE, GET, NEW, ORIGINAL, REPLY, SEEN_REPLY, STATUS, USE
from chains.netlink import CREATE, EXCLUSIVE, NESTED, attribute, decode
from chains.nfnetlink import FAMILY

_SOURCE_NAT, _TIMEOUT, _MARK, _DESTINATION_NAT, _MARK_MASK = 6, 7, 8, 13, 21
# A stored format. This bit of the connection mark makes a flow ours, and the upper half is its tag.
_OURS, _TAG_SHIFT = 0x800, 16
_ONLY_OURS = attribute(_MARK, _OURS.to_bytes(4)) + attribute(_MARK_MASK, _OURS.to_bytes(4))
_SOURCE_PORTS = range(1024, 65536)
_SECONDS_UNTIL_THE_FIRST_PACKET = 5
_TRANSPARENT = {4: (socket.IPPROTO_IP, socket.IP_TRANSPARENT), 6: (socket.IPPROTO_IPV6, 75)}


class Flow(NamedTuple):
    caller: Destination
    dialled: Destination  # on this host


class Entry(NamedTuple):
    name: bytes  # by which the kernel knows it
    to: bytes  # a packed address
    tag: int
    is_answered: bool


class Flows:
    """For one thread. The kernel translates only while some table has a chain of the type nat."""

    def __init__(self) -> None:
        self._kernel = nfnetlink.open_socket()

    def forget_untranslated(self, flows: Iterable[Flow]) -> None:
        """A packet for a socket of ours leaves an entry. A translated one has other replies, and stays."""
        names = [
            conntrack.body(caller.address.version, _tuple(REPLY, dialled, caller))
            for caller, dialled in flows
        ]
        self._kernel.change(USE, DELETE, 0, names, [errno.ENOENT])

    def translate(self, flow: Flow, to: Destination, tag: int, first_packet: bytes) -> bool:
        """Sends the flow there, from our own address. False if it is tracked already."""
        (caller, dialled), family = flow, to.address.version
        entry = [
            _tuple(ORIGINAL, caller, dialled),
            _tuple(REPLY, dialled, caller),
            _nat(_DESTINATION_NAT, to.address.packed, range(to.port, to.port + 1)),
            _nat(_SOURCE_NAT, _own_address_towards(to.address), _SOURCE_PORTS),
            attribute(_TIMEOUT, _SECONDS_UNTIL_THE_FIRST_PACKET.to_bytes(4)),
            attribute(_MARK, (tag << _TAG_SHIFT | _OURS).to_bytes(4)),
        ]
        body = conntrack.body(family, b"".join(entry))
        if not self._kernel.change(USE, NEW, CREATE | EXCLUSIVE, [body], [errno.EEXIST]):
            return False
        # We have taken that packet, so it must come again in the caller's name.
        with socket.socket(SOCKET_FAMILY[family], socket.SOCK_DGRAM) as udp:
            udp.setsockopt(*_TRANSPARENT[family], 1)
            udp.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # its port may be the one we listen on
            udp.bind((str(caller.address), caller.port))
            udp.sendto(first_packet, socket.MSG_DONTWAIT, (str(dialled.address), dialled.port))
        return True

    def entries(self) -> Iterator[Entry]:
        for family in SOCKET_FAMILY:
            for found in self._kernel.dump(USE, GET, conntrack.body(family, _ONLY_OURS)):
                seen = decode(found, FAMILY.size)
                if (mark := int.from_bytes(seen.get(_MARK, b""))) & _OURS:
                    name, to = conntrack.name_of(family, seen), conntrack.sent_to(family, found)
                    yield Entry(name, to, mark >> _TAG_SHIFT, bool(seen[STATUS][-1] & SEEN_REPLY))

    def forget(self, entries: Iterable[Entry]) -> int:
        return self._kernel.change(USE, DELETE, 0, [each.name for each in entries], [errno.ENOENT])


def _tuple(kind: int, source: Destination, destination: Destination) -> bytes:
    return conntrack.tuple_of(kind, socket.IPPROTO_UDP, source, destination)


def _nat(kind: int, address: bytes, ports: range) -> bytes:
    least_and_most = attribute(1, ports[0].to_bytes(2)) + attribute(2, ports[-1].to_bytes(2))
    to = attribute(1 if len(address) == 4 else 4, address)
    return attribute(NESTED | kind, to + attribute(NESTED | 3, least_and_most))


def _own_address_towards(address: Address) -> bytes:
    with socket.socket(SOCKET_FAMILY[address.version], socket.SOCK_DGRAM) as udp:
        udp.connect((str(address), 1))  # which sends nothing
        return socket.inet_pton(udp.family, udp.getsockname()[0])
