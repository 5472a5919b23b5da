"""Finding the rules that take a connection before ours do, or drop it."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from chains.addresses import Address, Destination
from chains.errors import KernelError
from chains.foreign import iptables, nftables
from chains.foreign.walk import Action, Fate, Packet
from chains.iptables import save
from chains.iptables.tools import Tools
from chains.nftables import script
from chains.nftables.backend import SPARE_TABLE
from chains.nftables.library import Context
from chains.ruleset import Frame

_IPTABLES_PRIORITY = {"raw": -300, "mangle": -150, "nat": -100, "filter": 0}
_IPTABLES_SNAT_PRIORITY = 100


class Obstacle(NamedTuple):
    rule: str
    drops: bool  # else it gets there first
    is_certain: bool


class _Passage(NamedTuple):
    """A hook, and the packet before and after our translation there."""

    hook: str
    before: Packet
    after: Packet


class Survey:
    """Reads every other table once. One that cannot be read is passed over."""

    def __init__(self, frame: Frame, backend: str) -> None:
        self._frame, self._backend = frame, backend
        self._saves: dict[tuple[str, int, str], str] = {}
        for variant in ("nft", "legacy"):
            for family in frame.families:
                for table in _IPTABLES_PRIORITY:
                    with contextlib.suppress(KernelError):
                        if text := Tools(variant, family).save(table):
                            save.parse(text, table)
                            self._saves[variant, family, table] = text
        self._listings: list[list[dict[str, Any]]] = []
        with contextlib.suppress(KernelError, ValueError):
            self._list_native_tables()

    def obstacles(self, dialled: Destination, to: Address, *, is_forwarded: bool) -> list[Obstacle]:
        """For a connection to `dialled`, which we mean to translate to `to`."""
        frame = self._frame
        arrives = frame.interface if frame.inbound else None
        before, after = Packet(dialled, arrives), Packet(Destination(to, dialled.port), arrives)
        leaving = after if frame.inbound else after._replace(leaves_by=frame.interface)
        passages = [_Passage("prerouting" if frame.inbound else "output", before, after)]
        if frame.inbound:
            passages.append(_Passage("forward" if is_forwarded else "input", after, after))
        if is_forwarded or not frame.inbound:
            passages.append(_Passage("postrouting", leaving, leaving))
        return [
            found
            for passage in passages
            for found in (*self._in_iptables(passage), *self._in_native(passage))
        ]

    def _in_iptables(self, passage: _Passage) -> Iterator[Obstacle]:
        for (variant, family, table), text in self._saves.items():
            if family != passage.before.destination.address.version:
                continue
            priority = _IPTABLES_PRIORITY[table]
            if table == "nat" and passage.hook == "postrouting":
                priority = _IPTABLES_SNAT_PRIORITY
            packet = passage.before if table == "nat" or priority < self._priority(passage) else passage.after
            fate = iptables.fate_in(text, table, passage.hook.upper(), packet, self._frame)
            where = f"{'iptables' if family == 4 else 'ip6tables'}-{variant} -t {table} {fate.rule.text}"
            if table == "nat" and self._backend == f"iptables-{variant}":
                # We share this chain, so whatever ends it ahead of our rule hides that rule.
                if fate.rule.action not in (Action.OURS, Action.NONE) and passage.hook != "input":
                    yield Obstacle(where, False, fate.is_certain)
            else:
                yield from self._assess(where, fate, priority, passage)

    def _in_native(self, passage: _Passage) -> Iterator[Obstacle]:
        family = "ip" if passage.before.destination.address.version == 4 else "ip6"
        for objects in self._listings:
            for chain in (item["chain"] for item in objects if "chain" in item):
                if chain.get("hook") == passage.hook and chain["family"] in (family, "inet"):
                    # All NAT chains of a hook run at one point, that of iptables' nat table.
                    is_early = chain["type"] == "nat" or chain["prio"] < _IPTABLES_PRIORITY["nat"]
                    fate = nftables.fate_in(objects, chain, passage.before if is_early else passage.after)
                    yield from self._assess(f"nftables {fate.rule.text}", fate, chain["prio"], passage)

    def _assess(self, where: str, fate: Fate, priority: int, passage: _Passage) -> Iterator[Obstacle]:
        ours = self._priority(passage)
        if fate.rule.action == Action.DROP:
            yield Obstacle(where, True, fate.is_certain)
        elif fate.rule.action == Action.TRANSLATE and priority <= ours:
            # At equal priority, the order is that in which the tables were made.
            yield Obstacle(where, False, fate.is_certain and priority < ours)

    def _priority(self, passage: _Passage) -> int:
        is_source = passage.hook == "postrouting"
        if self._backend == "nftables":
            return script.SNAT_PRIORITY if is_source else script.DNAT_PRIORITY
        return _IPTABLES_SNAT_PRIORITY if is_source else _IPTABLES_PRIORITY["nat"]

    def _list_native_tables(self) -> None:
        seen = {
            ("ip" if family == 4 else "ip6", table)
            for variant, family, table in self._saves
            if variant == "nft"
        }
        seen |= {("inet", script.TABLE), ("inet", SPARE_TABLE)}
        with contextlib.closing(Context(prints_json=True)) as nft:
            for item in json.loads(nft.run("list tables"))["nftables"]:
                if (table := item.get("table")) and (table["family"], table["name"]) not in seen:
                    # In JSON, so that the table's name stays a name.
                    request = {"list": {"table": {"family": table["family"], "name": table["name"]}}}
                    self._listings.append(
                        json.loads(nft.run(json.dumps({"nftables": [request]})))["nftables"]
                    )
