"""Why a node gets less than it should. This is a value, never an exception, and holds up no other node."""

from enum import StrEnum
from typing import NamedTuple

_QUOTE_LIMIT = 80


class Reason(StrEnum):
    MALFORMED = "malformed"
    NO_ADDRESS = "no-address"
    TOO_MANY_ADDRESSES = "too-many-addresses"
    NO_TARGET = "no-target"
    UNMAPPED_FIRST = "unmapped-first"
    BAD_PORT = "bad-port"
    CLASH = "clash"
    NETWORK_FULL = "network-full"
    SETTINGS_DIFFER = "settings-differ"
    UNCONFIRMED = "unconfirmed"
    ADDRESS_TAKEN = "address-taken"
    PROTECTED = "protected"
    NO_KEY = "no-key"
    BAD_KEY = "bad-key"
    KEY_TAKEN = "key-taken"
    BAD_PREFIX = "bad-prefix"
    PREFIX_TAKEN = "prefix-taken"
    BAD_ENDPOINT = "bad-endpoint"


class Problem(NamedTuple):
    reason: Reason
    detail: str
    holder: str = ""  # who has what this node wanted

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}"


def quoted(text: str) -> str:
    """Text from a Node, made short and safe to show."""
    return ascii(text[:_QUOTE_LIMIT])
