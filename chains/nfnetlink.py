"""A few questions that nf_tables answers at once, however many rules it holds."""

import contextlib
import errno
import socket
import struct
from collections.abc import Iterator

from chains.errors import NEEDS_NET_ADMIN, KernelError, UnavailableError

_NETLINK_NETFILTER = 12
ERROR, DONE = 2, 3
REQUEST, DUMP, EXCLUSIVE, CREATE = 0x1, 0x300, 0x200, 0x400
NEW_TABLE, _GET_TABLE, DELETE_TABLE, _GET_CHAIN = (10 << 8 | number for number in (0, 1, 2, 4))
NEW_GENERATION, _GET_GENERATION = (10 << 8 | number for number in (15, 16))
_FAMILY_AT, _INET = 16, 1
_HEADER = struct.Struct("=IH")  # length and type
ATTRIBUTE = struct.Struct("=HH")  # length and type
_GENERATION = struct.Struct("!24xI")  # past the netlink, nfnetlink and attribute headers
DATAGRAM_BYTES = 65536


def open_socket() -> socket.socket:
    try:
        return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER)
    except OSError as error:
        raise UnavailableError(f"the kernel has no nfnetlink: {error.strerror}") from error


def messages(datagram: bytes) -> Iterator[tuple[int, bytes]]:
    """Each message's type and bytes."""
    offset = 0
    while offset + _HEADER.size <= len(datagram):
        length, kind = _HEADER.unpack_from(datagram, offset)
        yield kind, datagram[offset : offset + length]
        offset += max(16, (length + 3) & ~3)


def error_in(message: bytes) -> int:
    return -int(struct.unpack_from("=i", message, 16)[0])


def refusals(channel: socket.socket) -> Iterator[int]:
    """The error numbers for what was just sent. The kernel has dealt with it by the time `send` returns."""
    while True:
        try:
            yield error_in(channel.recv(DATAGRAM_BYTES, socket.MSG_DONTWAIT))
        except BlockingIOError:
            return


def generation_in(message: bytes) -> int:
    return int(_GENERATION.unpack_from(message)[0])


def generation(over: socket.socket | None = None) -> int:
    """The number that each transaction in this network namespace advances by one."""
    with contextlib.nullcontext(over) if over else open_socket() as channel:
        return generation_in(next(_ask(channel, _GET_GENERATION, REQUEST)))


def attribute(kind: int, payload: bytes) -> bytes:
    return ATTRIBUTE.pack(ATTRIBUTE.size + len(payload), kind) + payload + bytes(-len(payload) % 4)


def table_attribute(name: str) -> bytes:
    """The table's name is attribute 1 in every kind of message."""
    return attribute(1, f"{name}\0".encode())


def inet_tables_among(*names: str) -> list[str]:
    """libnftables would fetch every rule of every table to answer this."""
    with open_socket() as channel:
        tables = [table for table in _ask(channel, _GET_TABLE, REQUEST | DUMP) if table[_FAMILY_AT] == _INET]
    return [name for name in names if any(table_attribute(name) in table for table in tables)]


def any_chain_mentions(*words: str) -> bool:
    """Whether some chain, in any table, has one of these words in its name."""
    with open_socket() as channel:
        chains = _ask(channel, _GET_CHAIN, REQUEST | DUMP)
        return any(word.encode() in chain for chain in chains for word in words)


def _ask(channel: socket.socket, question: int, flags: int) -> Iterator[bytes]:
    channel.send(struct.pack("=IHHII4x", 20, question, flags, 0, 0))
    while True:
        for kind, message in messages(channel.recv(DATAGRAM_BYTES)):
            if kind == DONE:
                return
            if kind != ERROR:
                yield message
            elif error_in(message) == errno.EPERM:
                raise KernelError(f"not permitted to use netfilter: {NEEDS_NET_ADMIN}")
            else:
                raise UnavailableError("the kernel has no nf_tables")
