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
from chains.nftables.script import TABLE, map_name
from chains.ruleset import Changes

# So many fit one attribute's 64 kB, and the socket's buffer.
MOST_CHANGES = 500

_NFTABLES, _INET = 10, 1
_BEGIN, _END, _NEW, _DELETE = 16, 17, _NFTABLES << 8 | 12, _NFTABLES << 8 | 14
_REQUEST, _EXCLUSIVE, _CREATE = 0x1, 0x200, 0x400
_NESTED = 0x8000
# Attributes of a message, of its list of elements, of an element, and of a key or data.
_TABLE, _MAP, _ELEMENTS = 1, 2, _NESTED | 3
_ELEMENT = _NESTED | 1
_KEY, _DATA = _NESTED | 1, _NESTED | 2
_VALUE = 1
_HEAD = struct.Struct("=IHH8xBxH")  # length, type and flags; then the family, and a batch's subsystem
_ATTRIBUTE = struct.Struct("=HH")


def _attribute(kind: int, payload: bytes) -> bytes:
    return _ATTRIBUTE.pack(4 + len(payload), kind) + payload + bytes(-len(payload) % 4)


def _key(destination: Destination) -> bytes:
    """Each part of a concatenation is padded to four bytes."""
    port = b"" if destination.port == ANY_PORT else destination.port.to_bytes(2) + b"\0\0"
    return _attribute(_KEY, _attribute(_VALUE, destination.address.packed + port))


_OPENING, _CLOSING = (
    _HEAD.pack(_HEAD.size, kind, _REQUEST, 0, socket.htons(_NFTABLES)) for kind in (_BEGIN, _END)
)
_NAMES = {
    family: _attribute(_TABLE, f"{TABLE}\0".encode()) + _attribute(_MAP, f"{map_name(family)}\0".encode())
    for family in (4, 6)
}


def _transaction(changes: Changes) -> bytes:
    old: dict[int, list[bytes]] = {}
    new: dict[int, list[bytes]] = {}
    for destination, (before, after) in changes.items():
        family, key = destination.address.version, _key(destination)
        if before is not None:
            old.setdefault(family, []).append(_attribute(_ELEMENT, key))
        if after is not None:
            data = _attribute(_DATA, _attribute(_VALUE, after.packed))
            new.setdefault(family, []).append(_attribute(_ELEMENT, key + data))
    batch = _OPENING
    # Exclusive, for the reason that `script.update` gives.
    for kind, flags, by_family in ((_DELETE, 0, old), (_NEW, _CREATE | _EXCLUSIVE, new)):
        for version, elements in by_family.items():
            body = _NAMES[version] + _attribute(_ELEMENTS, b"".join(elements))
            batch += _HEAD.pack(_HEAD.size + len(body), kind, _REQUEST | flags, _INET, 0) + body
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
