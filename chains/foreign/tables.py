"""Reading every table that a packet meets, of all three tools."""

import contextlib
import json
import re
from collections import defaultdict
from typing import Any, NamedTuple

from chains.errors import KernelError, UnavailableError
from chains.foreign import iptables, nftables
from chains.foreign.walk import BaseChain
from chains.iptables.tools import Tools
from chains.nftables import script
from chains.nftables.backend import SPARE_TABLE
from chains.nftables.library import Context
from chains.ruleset import Frame

_PLAIN_NAME = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)


class Tables(NamedTuple):
    chains: list[BaseChain]
    faults: list[str]  # why some could not be read


def read(frame: Frame) -> Tables:
    tables = Tables([], [])
    done = {("inet", script.TABLE), ("inet", SPARE_TABLE)}
    for variant in ("nft", "legacy"):
        for family in frame.families:
            tools = Tools(variant, family)
            for table in iptables.PRIORITIES:
                try:
                    if text := tools.save(table):
                        tables.chains.extend(iptables.base_chains(text, variant, family, table, frame))
                except KernelError as error:
                    # What iptables-nft cannot read, libnftables can.
                    if variant == "legacy":
                        tables.faults.append(str(error))
                else:
                    if variant == "nft":
                        done.add(("ip" if family == 4 else "ip6", table))
    try:
        _read_native(tables, done)
    except UnavailableError:
        pass
    except KernelError as error:
        tables.faults.append(str(error))
    return tables


def _read_native(tables: Tables, done: set[tuple[str, str]]) -> None:
    with contextlib.closing(Context(prints_json=True)) as nft:
        chains = defaultdict(list)
        for chain in (item["chain"] for item in _list(nft, "chains") if "chain" in item):
            chains[chain["family"], chain["table"]].append(chain["name"])
        for family, table in sorted(chains.keys() - done):
            try:
                tables.chains.extend(
                    nftables.base_chains(_listing(nft, family, table, chains[family, table]))
                )
            except KernelError as error:
                tables.faults.append(str(error))


def _listing(nft: Context, family: str, table: str, chains: list[str]) -> list[Any]:
    """libnftables 1.0.6 reads freed memory when it prints a table's flags as JSON, so it never gets to."""
    flags = _flags(family, table)
    if not flags:
        return _list(nft, "table", family=family, name=table)
    if "dormant" in flags:
        return []
    return [item for name in chains for item in _list(nft, "chain", family=family, table=table, name=name)]


def _flags(family: str, table: str) -> str:
    if _PLAIN_NAME.fullmatch(table):  # only then is it safe in a command
        with contextlib.suppress(KernelError), contextlib.closing(Context()) as nft:
            flags = re.search(r"^\tflags (.*)", nft.run(f"list table {family} {table}"), re.MULTILINE)
            return flags[1] if flags else ""
    return "unknown"


def _list(nft: Context, kind: str, **which: str) -> list[Any]:
    """Asks in JSON, so that a name stays a name."""
    try:
        return list(json.loads(nft.run(json.dumps({"nftables": [{"list": {kind: which}}]})))["nftables"])
    except ValueError:
        raise KernelError(f"libnftables gave a listing that is not JSON for {kind} {which}") from None
