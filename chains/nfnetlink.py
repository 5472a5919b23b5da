"""A few questions that nf_tables answers at once, however many rules it holds."""

import contextlib
import errno
import itertools
import struct
from collections.abc import Iterable, Iterator

from chains import netlink
from chains.errors import NEEDS_NET_ADMIN, KernelError, UnavailableError

_NETLINK_NETFILTER = 12
NEW_TABLE, _GET_TABLE, DELETE_TABLE, _GET_CHAIN = (10 << 8 | number for number in (0, 1, 2, 4))
_GET_RULE, NEW_GENERATION, _GET_GENERATION = (10 << 8 | number for number in (7, 15, 16))
ANY_FAMILY, INET, IP, IP6 = 0, 1, 2, 10
_CHAIN_NAME, _RULE_CHAIN = 3, 2
_MOST_CHAINS = 5000
FAMILY = struct.Struct("B3x")  # opens the body of each message
_GENERATION = struct.Struct("!24xI")  # past the netlink, nfnetlink and attribute headers
_READ = "read nf_tables"


def open_socket() -> netlink.Socket:
    try:
        return netlink.Socket(_NETLINK_NETFILTER)
    except OSError as error:
        raise UnavailableError(f"the kernel has no nfnetlink: {error.strerror}") from error


def generation_in(message: bytes) -> int:
    return int(_GENERATION.unpack_from(message)[0])


def generation(channel: netlink.Socket) -> int:
    """The number that each transaction in this network namespace advances by one."""
    with _explaining():
        channel.send(netlink.request(_GET_GENERATION, 0, FAMILY.pack(ANY_FAMILY)))
        netlink.body_of(_READ, answer := channel.recv(netlink.DATAGRAM_BYTES))
    return generation_in(answer)


def table_attribute(name: str) -> bytes:
    """The table's name is attribute 1 in every kind of message."""
    return _named(1, name)


def get(channel: netlink.Socket, question: int, family: int, which: bytes) -> bytes | None:
    """The attributes of one object of nf_tables, if it exists."""
    with _explaining():
        found = channel.get(_READ, question, FAMILY.pack(family) + which, [errno.ENOENT])
    return found and found[FAMILY.size :]


def dump(channel: netlink.Socket, question: int, family: int, which: bytes = b"") -> Iterator[bytes]:
    """The attributes of each object."""
    with _explaining():
        for found in channel.dump(_READ, question, FAMILY.pack(family) + which):
            yield found[FAMILY.size :]


def inet_tables_among(*names: str) -> list[str]:
    with open_socket() as channel:
        return [name for name in names if get(channel, _GET_TABLE, INET, table_attribute(name))]


def any_chain_mentions(*words: str) -> bool:
    """Whether some chain, in any table, has one of these words in its name.

    The kernel's time to list chains grows with the square of their number. So past `_MOST_CHAINS` we see
    only those of iptables' nat and mangle tables that have just that name, or that a built-in one jumps to.
    """

    def mention(objects: Iterable[bytes]) -> bool:
        return any(word.encode() in each for each in objects for word in words)

    with open_socket() as channel:
        chains = list(itertools.islice(dump(channel, _GET_CHAIN, ANY_FAMILY), _MOST_CHAINS))
    if (is_found := mention(chains)) or len(chains) < _MOST_CHAINS:
        return is_found
    with open_socket() as channel:
        for family, table in itertools.product((IP, IP6), map(table_attribute, ("nat", "mangle"))):
            if any(get(channel, _GET_CHAIN, family, table + _named(_CHAIN_NAME, word)) for word in words):
                return True
            for built_in in ("PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"):
                if mention(dump(channel, _GET_RULE, family, table + _named(_RULE_CHAIN, built_in))):
                    return True
    return False


def _named(kind: int, name: str) -> bytes:
    return netlink.attribute(kind, f"{name}\0".encode())


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except netlink.NetlinkRefusalError as refusal:
        if refusal.code == errno.EPERM:
            raise KernelError(f"not permitted to use netfilter: {NEEDS_NET_ADMIN}") from None
        if refusal.code in (errno.EINVAL, errno.EOPNOTSUPP):
            raise UnavailableError("the kernel has no nf_tables") from None
        raise
