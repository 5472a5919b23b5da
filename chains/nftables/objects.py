"""Sets and chains. Like a statement, each knows both its words and its attributes."""

import functools
import struct
from typing import NamedTuple

from chains.nftables.attributes import UNSET, Attributes
from chains.nftables.statements import Statement
from chains.ruleset import Purpose

# nft's number for each type, and the bytes that it takes in a key.
_TYPES = {"ipv4_addr": (7, 4), "ipv6_addr": (8, 16), "inet_service": (13, 4)}
_TYPE_BITS = 6
SET_NAME, _SET_FLAGS, _KEY_TYPE, _KEY_BYTES, _VALUE_TYPE, _VALUE_BYTES = range(2, 8)
_DESCRIPTION, _TIMEOUT, _PER_ELEMENT, _MOST_ELEMENTS = 9, 11, 17, 1
_IS_MAP, _TIMES_OUT, _IS_DYNAMIC = 0x8, 0x10, 0x20
_METER_SIZE, _METER_SECONDS = 16384, 2
# The notes that nft keeps in a set's user data, and needs in order to print it.
_KEY_ORDER, _VALUE_ORDER, _KEY_EXPRESSION, _VALUE_IS_INTERVAL = 0, 1, 3, 6
_BIG_ENDIAN, _CONCATENATION = 2, 13

HOOKS = ("prerouting", "input", "forward", "output", "postrouting")
CHAIN_NAME, HOOK, POLICY, CHAIN_TYPE = 3, 4, 5, 7
HOOK_NUMBER, PRIORITY = 1, 2
ACCEPT = 1


class Set(NamedTuple):
    """With a type of value, it is a map."""

    name: str
    key: tuple[str, ...]
    value: str = ""
    purpose: Purpose = Purpose.JUMP
    is_meter: bool = False  # packets fill it

    @property
    def heading(self) -> str:
        return f"{'map' if self.value else 'set'} {self.name}"

    @property
    def text(self) -> str:
        kind = f"type {' . '.join(self.key)}" + (f" : {self.value}" if self.value else "")
        meter = f"; size {_METER_SIZE}; flags dynamic,timeout; timeout {_METER_SECONDS}s"
        return kind + meter if self.is_meter else kind

    def attributes(self) -> Attributes:
        numbers, sizes = zip(*(_TYPES[part] for part in self.key), strict=True)
        value_type, value_bytes = _TYPES.get(self.value, (UNSET, UNSET))
        meter: Attributes = {
            _SET_FLAGS: _IS_DYNAMIC | _TIMES_OUT,
            _DESCRIPTION: {_MOST_ELEMENTS: _METER_SIZE},
            _TIMEOUT: (1000 * _METER_SECONDS).to_bytes(8),
        }
        return {
            SET_NAME: self.name,
            _SET_FLAGS: _IS_MAP if self.value else 0,
            _KEY_TYPE: functools.reduce(lambda whole, part: whole << _TYPE_BITS | part, numbers),
            _KEY_BYTES: sum(sizes),
            _VALUE_TYPE: value_type,
            _VALUE_BYTES: value_bytes,
            _DESCRIPTION: {_MOST_ELEMENTS: UNSET},
            _TIMEOUT: UNSET,
            _PER_ELEMENT: UNSET,
            **(meter if self.is_meter else {}),
        }

    def user_data(self) -> bytes:
        """As nft 1.0.6 writes it. What nft writes from 1.1.2 on crashes the older ones."""
        is_joined = len(self.key) > 1
        notes = _note(_KEY_ORDER, 0 if is_joined else _BIG_ENDIAN)
        if self.value:
            notes += _note(_VALUE_ORDER, _BIG_ENDIAN)
        if is_joined:
            notes += _note(_KEY_EXPRESSION, _note(0, _CONCATENATION) + _note(1, b""))
        return notes + (_note(_VALUE_IS_INTERVAL, 0) if self.value else b"")


def _note(kind: int, value: int | bytes) -> bytes:
    payload = struct.pack("=I", value) if isinstance(value, int) else value
    return bytes([kind, len(payload)]) + payload


class Chain(NamedTuple):
    name: str
    kind: str
    hook: str
    priority: int
    rules: list[Statement]
    purpose: Purpose | None = None
    policy: str = "accept"

    @property
    def heading(self) -> str:
        return f"chain {self.name}"

    @property
    def text(self) -> str:
        return f"type {self.kind} hook {self.hook} priority {self.priority}; policy {self.policy};"

    def attributes(self) -> Attributes:
        return {
            CHAIN_NAME: self.name,
            HOOK: {HOOK_NUMBER: HOOKS.index(self.hook), PRIORITY: self.priority},
            POLICY: ACCEPT if self.policy == "accept" else 0,
            CHAIN_TYPE: self.kind,
        }
