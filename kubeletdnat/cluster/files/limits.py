"""How much input we take. A dump of 50,000 Nodes of 10 kB is 0.5 GB, and about 12 levels deep."""

from itertools import accumulate

MAX_BYTES = 2 * 2**30
MAX_DEPTH = 100
MAX_ALIAS_GROWTH = 100  # what YAML aliases may add, in multiples of the file's size
MIN_ALIAS_BYTES = 2**20  # what they may add to a file however small

TOO_LARGE = f"is larger than the limit of {MAX_BYTES // 2**30} GiB"
TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels"
TOO_MANY_ALIASES = f"aliases expand past the limit of {MAX_ALIAS_GROWTH} times the size of the file"

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[{]}"'))


def depth_of(json: bytes) -> int:
    """Counts brackets outside strings. msgspec's own limit is the stack, which varies with the Python."""
    structure = json.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    brackets = b"".join(structure.replace(b'""', b"").split(b'"')[::2])  # most strings are now empty
    return max(accumulate(1 if bracket in b"[{" else -1 for bracket in brackets))
