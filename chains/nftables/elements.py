"""A few element updates, sent to the kernel as they are.

Before each command libnftables reads the chains of every table. Beside kube-proxy's thousands, that makes
an update a hundred times slower.
"""

import os
import socket
import struct

from chains import nfnetlink
from chains.addresses import ANY_PORT, Destination
from chains.errors import KernelError
from chains.nfnetlink import CREATE, EXCLUSIVE, REQUEST, attribute
from chains.nftables.script import TABLE, map_name
from chains.ruleset import Changes

# So many fit one attribute's 64 kB, and the socket's buffer.
MOST_CHANGES = 500

_NFTABLES, _INET = 10, 1
_BEGIN, _END, _NEW, _DELETE = 16, 17, _NFTABLES << 8 | 12, _NFTABLES << 8 | 14
_NESTED = 0x8000
# Attributes of a message, of its list of elements, of an element, and of a key or data.
_MAP, _ELEMENTS = 2, _NESTED | 3
_ELEMENT = _NESTED | 1
_KEY, _DATA = _NESTED | 1, _NESTED | 2
_VALUE = 1
_HEAD = struct.Struct("=IHH8xBxH")  # length, type and flags; then the family, and a batch's subsystem


def _key(destination: Destination) -> bytes:
    """Each part of a concatenation is padded to four bytes."""
    port = b"" if destination.port == ANY_PORT else destination.port.to_bytes(2) + b"\0\0"
    return attribute(_KEY, attribute(_VALUE, destination.address.packed + port))


_OPENING, _CLOSING = (
    _HEAD.pack(_HEAD.size, kind, REQUEST, 0, socket.htons(_NFTABLES)) for kind in (_BEGIN, _END)
)
_NAMES = {
    family: nfnetlink.table_attribute(TABLE) + attribute(_MAP, f"{map_name(family)}\0".encode())
    for family in (4, 6)
}


def _transaction(changes: Changes) -> bytes:
    old: dict[int, list[bytes]] = {}
    new: dict[int, list[bytes]] = {}
    for destination, (before, after) in changes.items():
        family, key = destination.address.version, _key(destination)
        if before is not None:
            old.setdefault(family, []).append(attribute(_ELEMENT, key))
        if after is not None:
            data = attribute(_DATA, attribute(_VALUE, after.packed))
            new.setdefault(family, []).append(attribute(_ELEMENT, key + data))
    batch = _OPENING
    # Exclusive, for the reason that `script.update` gives.
    for kind, flags, by_family in ((_DELETE, 0, old), (_NEW, CREATE | EXCLUSIVE, new)):
        for version, elements in by_family.items():
            body = _NAMES[version] + attribute(_ELEMENTS, b"".join(elements))
            batch += _HEAD.pack(_HEAD.size + len(body), kind, REQUEST | flags, _INET, 0) + body
    return batch + _CLOSING


class ElementWriter:
    def __init__(self) -> None:
        self._socket = nfnetlink.open_socket()

    def commit(self, changes: Changes) -> None:
        """All of them, or none."""
        try:
            self._socket.send(_transaction(changes))
            if refusals := list(nfnetlink.refusals(self._socket)):
                raise OSError(refusals[0], os.strerror(refusals[0]))
        except OSError as error:
            raise KernelError(f"cannot update the maps of table inet {TABLE}: {error.strerror}") from error

    def close(self) -> None:
        self._socket.close()
