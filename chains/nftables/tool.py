"""What only the `nft` program can put into words.

Never by way of libnftables: a set that a newer version made, in any table, crashes it and its process.
"""

import json
import re
from typing import Any

from chains.errors import KernelError, UnavailableError
from chains.process import find_tool, run_tool

# Parsed, a listing takes about ten times its size.
_MOST_BYTES = 16 << 20
_WITH_HANDLE = re.compile(r"^\t+(.*) # handle (\d+)$", re.MULTILINE)


def list_as_json(kind: str, which: dict[str, str], seconds: float) -> list[Any]:
    """Asks in JSON too, so that a name stays a name."""
    question = json.dumps({"nftables": [{"list": {kind: which}}]})
    try:
        return list(json.loads(_run(question, seconds, "--json"))["nftables"])
    except ValueError:
        raise KernelError("nft gave a listing that is not JSON") from None


def words_by_handle(table: str) -> dict[int, str]:
    """How nft prints each rule and heading of a table, if it can do so soon."""
    try:
        # Which priorities have names differs between versions.
        listing = _run(f"list table inet {table}", 3, "--numeric-priority", "--handle", "--terse")
    except KernelError:
        return {}
    return {int(handle): text for text, handle in _WITH_HANDLE.findall(listing)}


def _run(script: str, seconds: float, *options: str) -> str:
    if not (program := find_tool("nft")):
        raise UnavailableError("nft is not installed")
    output = run_tool(
        [program, *options, "--file", "-"], f"{script}\n", seconds=seconds, most_bytes=_MOST_BYTES
    )
    if output.status == 0:
        return output.stdout
    # The first error, and the line that it quotes.
    said = " at: ".join(line.strip()[:200] for line in output.stderr.splitlines()[:2] if line)
    raise KernelError(f"nft failed: {said or output.complaint()}")
