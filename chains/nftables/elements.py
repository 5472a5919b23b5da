"""The elements of our maps and sets: writing them, and reading them back. There may be very many."""

import functools
import struct
from collections.abc import Iterable, Iterator, Mapping
from ipaddress import ip_address

from chains.addresses import ANY_PORT, Address, Destination
from chains.errors import KernelError
from chains.netlink import ATTRIBUTE, CREATE, EXCLUSIVE, NESTED, attribute, decode, each_attribute
from chains.nftables.attributes import LIST_ITEM, encode
from chains.nftables.channel import DELETE, ELEMENTS, IN_TABLE, NEW, Channel, Command
from chains.nftables.layout import TABLE, map_name, refused_name, set_name
from chains.nftables.statements import ADDRESS_BYTES
from chains.ruleset import (
    REFUSED,
    Change,
    Changes,
    Difference,
    FixedRule,
    Frame,
    NodeChanges,
    Nodes,
    Purpose,
    Translations,
)

# In one command: so many fit an attribute's 64 kB.
MOST_CHANGES = 500

# A key and a value as the kernel holds them. In a set, the value is empty.
Element = tuple[bytes, bytes]
# By the name of a set, what `read` gives.
Found = Mapping[str, list[tuple[Element, bool]]]

_IN_SET, _LIST = 2, 3
_KEY, _DATA, _VALUE = 1, 2, 1
_EXTRAS = range(3, 12)  # flags, a timeout, a comment, a counter and the like
_PORT = struct.Struct("!H2x")  # each part of a concatenation is padded to four bytes
_TWO_HEADERS = 2 * ATTRIBUTE.size
_MOST_READINGS = 20
_REFUSED = {family: address.packed for family, address in REFUSED.items()}
# Those of our sets that hold translations, with their families.
HOLDERS = {name(family): family for name in (map_name, refused_name) for family in (4, 6)}


def add(table: str, translations: Iterable[tuple[Destination, Address]]) -> list[Command]:
    return update({destination: Change(None, to) for destination, to in translations}, table)


def update(changes: Changes, table: str = TABLE) -> list[Command]:
    """A Node's event waits for this, so it makes few calls."""
    items: dict[int, dict[str, list[bytes]]] = {DELETE: {}, NEW: {}}
    for destination, (before, after) in changes.items():
        family, key = destination.address.version, _key(destination)
        if before is not None:
            name, _ = _place(family, before.packed)
            items[DELETE].setdefault(name, []).append(_item(key))
        if after is not None:
            name, value = _place(family, after.packed)
            items[NEW].setdefault(name, []).append(_item(key, value))
    commands = []
    for verb, by_name in items.items():
        for name, listed in by_name.items():
            commands += _write(verb, table, name, listed)
    return commands


def update_nodes(table: str, frame: Frame, changes: NodeChanges) -> Iterator[Command]:
    for n in frame.pod_families:
        for verb, is_new in ((DELETE, False), (NEW, True)):
            keys = (one.packed for one, came in changes.items() if came == is_new and one.version == n)
            yield from _write(verb, table, set_name(n), list(map(_item, keys)))


def _place(family: int, to: bytes) -> tuple[str, bytes]:
    """The set that holds a translation to this address, and its value there."""
    return (refused_name(family), b"") if to == _REFUSED[family] else (map_name(family), to)


def _item(key: bytes, value: bytes = b"") -> bytes:
    before_key, before_value = _headers(len(key), len(value))
    return before_key + key + before_value + value


def _write(verb: int, table: str, name: str, items: list[bytes]) -> list[Command]:
    # Otherwise nothing is committed where another writer was first, and we would count its commit as ours.
    flags = CREATE | EXCLUSIVE if verb == NEW else 0
    commands = []
    for start in range(0, len(items), MOST_CHANGES):
        body = _naming(table, name) + attribute(NESTED | _LIST, b"".join(items[start : start + MOST_CHANGES]))
        commands.append(Command(f"update the maps of table inet {table}", ELEMENTS + verb, flags, body))
    return commands


def read(channel: Channel, name: str) -> list[tuple[Element, bool]]:
    """Each element of one of our sets, and whether it is plain."""
    for _ in range(_MOST_READINGS):
        parts = channel.dump(ELEMENTS, {IN_TABLE: TABLE, _IN_SET: name})
        items = [each for part in parts for _, each in each_attribute(decode(part).get(_LIST, b""))]
        # A hash that is resized meanwhile shows some elements twice, in place of others.
        if len(set(items)) == len(items):
            return list(map(_parse, items))
    raise KernelError(f"cannot read {name} of table inet {TABLE}: it keeps changing")


def compare(found: Found, translations: Translations) -> Difference:
    """Compares bytes, and makes addresses only of the few that differ."""
    difference, held = Difference(), {}
    for name, family in HOLDERS.items():
        size = ADDRESS_BYTES[family]
        for (key, stored), is_plain in found.get(name, ()):
            value = stored or _REFUSED[family]
            is_in_place = key not in held and _place(family, value) == (name, stored)
            fits = len(value) == size and len(key) in (size, size + _PORT.size)
            if is_plain and is_in_place and fits and (len(key) == size or _is_port(key[size:])):
                held[key] = value
            else:
                words = f"{_destination(key, size)} : {ip_address(value)}" if fits else key.hex() or "*"
                difference.surplus.append(FixedRule(f"element: {words} in {name}, not as we write it"))
    for destination, to in translations.items():
        if (before := held.pop(_key(destination), None)) != to.packed:
            difference.translations[destination] = Change(ip_address(before) if before else None, to)
    for key, value in sorted(held.items()):
        difference.translations[_destination(key, len(value))] = Change(ip_address(value), None)
    return difference


def compare_nodes(found: Found, family: int, nodes: Nodes) -> Difference:
    name, wanted = set_name(family), {one.packed for one in nodes if one.version == family}
    listed = found.get(name, ())
    lacking = wanted - {key for (key, _), is_plain in listed if is_plain}
    missing = [FixedRule(f"set {name}: {ip_address(key)}", Purpose.MASQUERADE) for key in sorted(lacking)]
    surplus = [
        FixedRule(f"set {name}: {ip_address(key) if len(key) in (4, 16) else key.hex() or '*'}")
        for (key, _), _ in listed
        if key not in wanted
    ]
    return Difference(missing=missing, surplus=surplus)


def _key(destination: Destination) -> bytes:
    address, port = destination
    return address.packed if port == ANY_PORT else address.packed + _PORT.pack(port)


def _is_port(part: bytes) -> bool:
    return part[:2] != part[2:] == b"\0\0"


def _destination(key: bytes, size: int) -> Destination:
    return Destination(ip_address(key[:size]), int.from_bytes(key[size : size + 2]))


@functools.cache
def _naming(table: str, name: str) -> bytes:
    return encode({IN_TABLE: table, _IN_SET: name})


@functools.cache
def _headers(key_bytes: int, value_bytes: int) -> tuple[bytes, bytes]:
    """What goes before a key, and before a value. It depends on their sizes alone."""
    key, value = (
        attribute(NESTED | kind, attribute(_VALUE, bytes(size))) if size else b""
        for kind, size in ((_KEY, key_bytes), (_DATA, value_bytes))
    )
    return attribute(NESTED | LIST_ITEM, key + value)[: 3 * ATTRIBUTE.size], value[:_TWO_HEADERS]


def _parse(item: bytes) -> tuple[Element, bool]:
    end, kind = ATTRIBUTE.unpack_from(item)
    if kind & ~NESTED == _KEY and end % 4 == 0 and len(item) > end:
        # Nearly always a key and a value are all.
        size, kind = ATTRIBUTE.unpack_from(item, end)
        if kind & ~NESTED == _DATA and end + size == len(item):
            return (item[_TWO_HEADERS:end], item[end + _TWO_HEADERS :]), True
    parts = decode(item)
    key, value = parts.pop(_KEY, b"")[ATTRIBUTE.size :], parts.pop(_DATA, b"")[ATTRIBUTE.size :]
    return (key, value), not any(any(parts.get(extra, b"")) for extra in _EXTRAS)
