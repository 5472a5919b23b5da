"""What the kernel tells about its legacy tables without running a tool."""

import ctypes
import hashlib
import socket
import struct
from pathlib import Path

from chains.addresses import SOCKET_FAMILY

_LIBC = ctypes.CDLL(None, use_errno=True)
_LEVEL = {4: socket.IPPROTO_IP, 6: socket.IPPROTO_IPV6}
_GET_INFO, _GET_ENTRIES = 64, 65
_INFO = struct.Struct("=32s48xI")  # struct ipt_getinfo: the name, hooks and count, and the size in bytes
_ENTRIES = struct.Struct("=32sI4x")  # struct ipt_get_entries, which the rules follow
# Where struct ipt_entry and ip6t_entry have their own length, and their 16 bytes of counters.
_LENGTH_AT = {4: 90, 6: 142}
_COUNTERS_AT = {4: 96, 6: 152}


def is_loaded(family: int, table: str) -> bool:
    """Reading a table creates it, and from then on iptables-nft warns about it. So ask this first."""
    try:
        names = Path(f"/proc/thread-self/net/ip{'' if family == 4 else 6}_tables_names").read_text()
    except FileNotFoundError:
        return False
    except PermissionError:
        return True  # let the tool say what is missing
    return table in names.split()


def fingerprint(family: int, table: str) -> bytes | None:
    """A digest of the table's rules, at a small part of the cost of a save. None if there is no telling."""
    if not is_loaded(family, table):
        return b""
    try:
        with socket.socket(SOCKET_FAMILY[family], socket.SOCK_RAW, socket.IPPROTO_RAW) as channel:
            _, size = _INFO.unpack(_ask(channel, family, _GET_INFO, _INFO.pack(table.encode(), 0)))
            entries = _ask(channel, family, _GET_ENTRIES, _ENTRIES.pack(table.encode(), size) + bytes(size))
    except OSError:
        return None
    offset = _ENTRIES.size
    while offset < len(entries):
        counters = offset + _COUNTERS_AT[family]
        entries[counters : counters + 16] = bytes(16)
        (length,) = struct.unpack_from("=H", entries, offset + _LENGTH_AT[family])
        if not length:
            return None
        offset += length
    return hashlib.sha256(entries).digest()


def _ask(channel: socket.socket, family: int, option: int, question: bytes) -> bytearray:
    """Python's getsockopt cannot pass a question in, so this one goes through the C library."""
    buffer = bytearray(question)
    pointer = (ctypes.c_char * len(buffer)).from_buffer(buffer)
    length = ctypes.c_uint32(len(buffer))
    if _LIBC.getsockopt(channel.fileno(), _LEVEL[family], option, pointer, ctypes.byref(length)):
        raise OSError(ctypes.get_errno(), "getsockopt")
    return buffer


class FingerprintWitness:
    """Legacy tables announce nothing, so compare them with how they were when we last read them.

    Our own writes count as touches too. That costs one read, and misses nothing that happened beside them.
    """

    def __init__(self, tables: list[tuple[int, str]]) -> None:
        self._tables = tables
        self._trusted: list[bytes | None] = [None]

    def wrote(self) -> None:
        self._trusted = [None]

    def touched(self) -> bool:
        return None in self._trusted or self._trusted != self._fingerprints()

    def trust(self) -> None:
        self._trusted = self._fingerprints()

    def close(self) -> None:
        """It holds nothing open."""

    def _fingerprints(self) -> list[bytes | None]:
        return [fingerprint(family, table) for family, table in self._tables]
