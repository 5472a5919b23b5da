"""Routes by the thousand. pyroute2 takes half a millisecond to write one, and a tenth to read it."""

import socket
import struct
from collections.abc import Sequence

from chains.addresses import SOCKET_FAMILY, Address
from chains.nfnetlink import (
    ATTRIBUTE,
    CREATE,
    DATAGRAM_BYTES,
    DONE,
    DUMP,
    ERROR,
    EXCLUSIVE,
    REQUEST,
    attribute,
    error_in,
    messages,
    refusals,
)

NEW_ROUTE, DELETE_ROUTE, _GET_ROUTE = 24, 25, 26
_MAIN_TABLE, _SCOPE_LINK, UNICAST = 254, 253, 1
_DESTINATION, _LINK, _GATEWAY, _METRIC = 1, 4, 5, 6
# The netlink header's length, type and flags; then family, prefix length, table, protocol, scope and type.
_HEAD = struct.Struct("=IHH8xBB2xBBBB4x")
_NUMBER = struct.Struct("=HHI")
# Should each of them fail, the errors must still fit the socket's buffer.
_ROUTES_PER_SEND = 100


class BulkSocket:
    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
        self._socket.bind((0, 0))
        self.port: int = self._socket.getsockname()[0]

    def close(self) -> None:
        self._socket.close()

    def dump(self, version: int) -> list[bytes]:
        """The main table's routes, undecoded."""
        family = SOCKET_FAMILY[version]
        self._socket.send(_HEAD.pack(_HEAD.size, _GET_ROUTE, REQUEST | DUMP, family, 0, 0, 0, 0, 0))
        routes: list[bytes] = []
        while True:
            for kind, message in messages(self._socket.recv(DATAGRAM_BYTES)):
                if kind in (DONE, ERROR):
                    if code := error_in(message):
                        raise OSError(code, "route dump")
                    return routes
                # With IPv6 off, the kernel answers with the other families' routes.
                if _HEAD.unpack_from(message)[3:6:2] == (family, _MAIN_TABLE):
                    routes.append(message)

    def change(self, verb: int, hosts: Sequence[tuple[Address, int]], metric: int, protocol: int) -> set[int]:
        """Add or delete a route to each address through its link. Returns the error numbers."""
        flags = REQUEST | (CREATE | EXCLUSIVE if verb == NEW_ROUTE else 0)
        errors: set[int] = set()
        for start in range(0, len(hosts), _ROUTES_PER_SEND):
            batch = bytearray()
            for address, link in hosts[start : start + _ROUTES_PER_SEND]:
                body = attribute(_DESTINATION, address.packed)
                body += _NUMBER.pack(8, _LINK, link) + _NUMBER.pack(8, _METRIC, metric)
                route = SOCKET_FAMILY[address.version], address.max_prefixlen, _MAIN_TABLE, protocol
                batch += _HEAD.pack(_HEAD.size + len(body), verb, flags, *route, _SCOPE_LINK, UNICAST) + body
            self._socket.send(batch)
            errors.update(refusals(self._socket))
        return errors


def plain_host_route(message: bytes) -> tuple[bytes, int, int, int] | None:
    """The packed address, link, metric and protocol of a route to one address with no gateway."""
    *_, length, _, protocol, _, kind = _HEAD.unpack_from(message)
    attributes, offset = {}, _HEAD.size
    while offset < len(message):
        size, name = ATTRIBUTE.unpack_from(message, offset)
        attributes[name] = message[offset + 4 : offset + size]
        offset += (size + 3) & ~3
    address = attributes.get(_DESTINATION, b"")
    if (
        kind != UNICAST
        or not 0 < length == 8 * len(address)
        or _GATEWAY in attributes
        or _LINK not in attributes
    ):
        return None
    link, metric = (struct.unpack("=I", attributes.get(name, bytes(4)))[0] for name in (_LINK, _METRIC))
    return address, link, metric, protocol
