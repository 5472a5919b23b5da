"""Reading every table that a packet meets, of all three tools."""

import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from chains import nfnetlink
from chains.errors import KernelError, UnavailableError
from chains.foreign import iptables, nftables
from chains.foreign.walk import BaseChain
from chains.iptables.tools import Tools
from chains.netlink import decode
from chains.nftables import layout, tool
from chains.nftables.attributes import text_in
from chains.nftables.channel import CHAINS, GET, IN_TABLE, TABLES
from chains.nftables.objects import CHAIN_NAME, HOOK
from chains.ruleset import Frame

_IP = {4: "ip", 6: "ip6"}
_FAMILIES = {"inet": nfnetlink.INET, "ip": nfnetlink.IP, "ip6": nfnetlink.IP6}
_TABLE_FLAGS, _DORMANT = 2, 1
_SECONDS_FOR_ONE, _SECONDS_FOR_ALL = 10, 20


class Tables(NamedTuple):
    chains: list[BaseChain]
    faults: list[str]  # why some could not be read


class _Native(NamedTuple):
    family: str
    name: str
    has_flags: bool
    chains: list[str]


def read(frame: Frame) -> Tables:
    tables = Tables([], [])
    done = {("inet", layout.TABLE), ("inet", layout.SPARE_TABLE)}
    for variant in ("nft", "legacy"):
        for family in frame.families:
            tools = Tools(variant, family)
            for table in iptables.PRIORITIES:
                try:
                    if text := tools.save(table):
                        tables.chains.extend(iptables.base_chains(text, variant, family, table, frame))
                    if variant == "nft":
                        done.add((_IP[family], table))
                except KernelError as error:
                    # What iptables-nft cannot read, nft can.
                    if variant == "legacy":
                        tables.faults.append(str(error))
    try:
        _read_native(tables, ["inet", *(_IP[n] for n in frame.families)], done)
    except UnavailableError:
        pass
    except KernelError as error:
        tables.faults.append(str(error))
    return tables


def _read_native(tables: Tables, families: list[str], done: set[tuple[str, str]]) -> None:
    """One `nft` for each table, so that one which crashes it costs no other."""
    end = time.monotonic() + _SECONDS_FOR_ALL
    unread = [table for table in _hooked_tables(families) if (table.family, table.name) not in done]
    for number, table in enumerate(unread):
        if time.monotonic() > end:
            tables.faults.append(f"{len(unread) - number} more nftables tables, for lack of time")
            return
        try:
            tables.chains.extend(nftables.base_chains(_listing(table)))
        except KernelError as error:
            tables.faults.append(f"table {table.family} {table.name}: {error}")


def _hooked_tables(families: list[str]) -> Iterator[_Native]:
    """Those that see packets: they are awake, and have a base chain."""
    with nfnetlink.open_socket() as channel:
        for family in families:
            chains: dict[bytes, list[str]] = defaultdict(list)
            hooked = set()
            for chain in map(decode, nfnetlink.dump(channel, CHAINS + GET, _FAMILIES[family])):
                chains[chain[IN_TABLE]].append(text_in(chain[CHAIN_NAME]))
                if HOOK in chain:
                    hooked.add(chain[IN_TABLE])
            for table in map(decode, nfnetlink.dump(channel, TABLES + GET, _FAMILIES[family])):
                name, flags = table[IN_TABLE], int.from_bytes(table[_TABLE_FLAGS])
                if name in hooked and not flags & _DORMANT:
                    yield _Native(family, text_in(name), bool(flags), chains[name])


def _listing(table: _Native) -> list[Any]:
    questions = [("table", {"name": table.name})]
    if table.has_flags:
        # nft 1.0.6 reads freed memory when it prints a table's flags as JSON, so it never gets to.
        questions = [("chain", {"table": table.name, "name": name}) for name in table.chains]
    end, listing = time.monotonic() + _SECONDS_FOR_ONE, []
    for kind, which in questions:
        if (seconds := end - time.monotonic()) < 1:
            raise KernelError(f"nft did not list it in {_SECONDS_FOR_ONE} s")
        listing += tool.list_as_json(kind, {"family": table.family, **which}, seconds)
    return listing
