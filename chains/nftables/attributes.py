"""Netlink attributes as plain values, which can be sent to nf_tables or held against what it reports."""

from collections.abc import Mapping
from dataclasses import dataclass

from chains.netlink import NESTED, attribute, decode, each_attribute

LIST_ITEM = 1


@dataclass(frozen=True)
class Implied:
    """What the kernel works out for itself. We never send it, and only some versions report it."""

    value: int


UNSET = Implied(0)
Attributes = Mapping[int, "Value"]
Value = int | str | bytes | Implied | Attributes | list[Attributes]


def encode(attributes: Attributes) -> bytes:
    return b"".join(_encode(kind, value) for kind, value in attributes.items())


def _encode(kind: int, value: Value) -> bytes:
    match value:
        case Implied():
            return b""
        case int() | str() | bytes():
            return attribute(kind, _plain(value))
        case list():
            return attribute(NESTED | kind, b"".join(_encode(LIST_ITEM, item) for item in value))
        case _:
            return attribute(NESTED | kind, encode(value))


def _plain(value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return (value % 2**32).to_bytes(4)
    return f"{value}\0".encode() if isinstance(value, str) else value


def text_in(payload: bytes) -> str:
    return payload.rstrip(b"\0").decode(errors="replace")


def agrees(wanted: Value, found: bytes) -> bool:
    """Kernels differ in what they report. So only what `wanted` names counts, and a zero may be left out."""
    match wanted:
        case Implied(value):
            return not found or found == _plain(value)
        case 0:
            return not any(found)
        case int() | str() | bytes():
            return found == _plain(wanted)
        case list():
            items = [item for _, item in each_attribute(found)]
            return len(items) == len(wanted) and all(map(agrees, wanted, items))
        case _:
            held = decode(found)
            return all(agrees(value, held.get(kind, b"")) for kind, value in wanted.items())
