"""Putting our chains into the kernel, and keeping them there."""

import dataclasses
import os
from collections.abc import Iterator
from typing import NamedTuple

from chains.addresses import Destination
from chains.commits import CommitWitness
from chains.errors import KernelError, TooLargeError, UnavailableError
from chains.iptables import restore, rules
from chains.iptables.legacy import FingerprintWitness
from chains.iptables.restore import Edit
from chains.iptables.rules import Hook, Layout
from chains.iptables.tools import Tools
from chains.iptables.tree import Tree
from chains.netlink import attribute
from chains.nfnetlink import any_chain_mentions
from chains.ruleset import Change, Changes, Difference, Frame, NodeChanges, Nodes, Translations

# A table is known by its family and name.
_EVERY_TABLE = [(family, table) for family in (4, 6) for table in rules.TABLES]
# How nf_tables names the chain of a rule. kube-proxy's own chain ends in the same word.
_IN_POSTROUTING = attribute(2, b"POSTROUTING\0").decode()


class _Reading(NamedTuple):
    family: int
    table: str
    found: Layout
    wanted: Layout
    edit: Edit
    overtaken: list[Hook]


def render(
    frame: Frame, translations: Translations, family: int, max_chain_rules: int, nodes: Nodes = ()
) -> str:
    """A script for `iptables-restore --noflush`, for a host that has none of our rules yet."""
    trees = _build_trees(frame, max_chain_rules, translations, nodes)
    layouts = {table: _layout(frame, family, table, trees) for table in rules.TABLES}
    return "".join(restore.whole_table(table, layout) for table, layout in layouts.items() if layout.hooks)


def _build_trees(frame: Frame, max_chain_rules: int, translations: Translations, nodes: Nodes) -> list[Tree]:
    root, of_nodes = rules.nodes_chain(frame.chain), {Destination(one): one for one in nodes}
    trees = [Tree(frame.chain, n, max_chain_rules, translations) for n in frame.families]
    return trees + [Tree(root, n, max_chain_rules, of_nodes, rules.masquerade_to) for n in frame.pod_families]


def _layout(frame: Frame, family: int, table: str, trees: list[Tree]) -> Layout:
    layout = rules.fixed_rules(frame, family, table)
    for tree in trees:
        if (tree.family, "nat") == (family, table):
            layout.chains |= tree.chains
    return layout


class Iptables:
    def __init__(self, variant: str, frame: Frame, max_chain_rules: int) -> None:
        self.name = f"iptables-{variant}"
        self._is_legacy = variant == "legacy"
        self._frame, self._max_chain_rules = frame, max_chain_rules
        self._tools = {family: Tools(variant, family) for family in (4, 6)}
        families = {*frame.families, 4, *([6] if os.path.exists("/proc/sys/net/ipv6") else [])}
        self._needed = [
            at for at in _EVERY_TABLE if at[0] in families and rules.fixed_rules(frame, *at).hooks
        ]
        # Other flags may have left rules in the tables that we do not need, so look there once too.
        self._to_read = _EVERY_TABLE
        self._trees: list[Tree] = []
        self._witness: CommitWitness | FingerprintWitness | None = None

    def reframe(self, frame: Frame) -> None:
        self._frame = frame
        # Balancers may be of another family. In place, since a witness shares the list.
        self._needed += {(each.endpoint.address.version, "nat") for each in frame.balancers} - {*self._needed}

    def check(self) -> None:
        for family, table in self._needed:
            self._tools[family].path("restore")
            self._tools[family].read(table)

    def holds_rules(self) -> bool:
        return bool(self._removals())

    def compare(self, translations: Translations, nodes: Nodes = ()) -> Difference:
        trees = _build_trees(self._frame, self._max_chain_rules, translations, nodes)
        return _describe(list(self._read(trees, _EVERY_TABLE)))

    def replace(self, translations: Translations, nodes: Nodes = ()) -> Difference:
        if self._witness:
            self._witness.trust()
        self._trees = _build_trees(self._frame, self._max_chain_rules, translations, nodes)
        readings = list(self._read(self._trees, self._to_read))
        # The mangle table first, so that nothing is translated before its guards stand.
        for reading in sorted(readings, key=lambda reading: (reading.family, reading.table)):
            self._apply(reading, self._trees)
            if hooks := reading.overtaken:  # no damage, so no part of the difference
                self._commit(reading.family, reading.table, Edit(unhook=hooks, hook=hooks).lines())
        self._to_read = self._needed
        return _describe(readings)

    def update(self, changes: Changes, nodes: NodeChanges | None = None) -> None:
        of_nodes = {
            Destination(one): Change(None, one) if came else Change(one, None)
            for one, came in (nodes or {}).items()
        }
        for tree in self._trees:
            if edit := Edit(*tree.apply(changes if tree.root == self._frame.chain else of_nodes)):
                self._commit(tree.family, "nat", edit.lines())

    def remove(self) -> bool:
        readings = self._removals()
        for reading in readings:
            self._apply(reading, [])
        return bool(readings)

    def watch(self) -> int | None:
        if self._is_legacy:
            self._witness = FingerprintWitness(self._needed)
            return None
        words = (self._frame.chain, rules.prefix(self._frame.chain), f"{self._frame.interface}\0")
        more = (rules.prefix(rules.nodes_chain(self._frame.chain)), _IN_POSTROUTING)
        self._witness = CommitWitness(
            {table for _, table in self._needed}, words + more if self._frame.pod_families else words
        )
        return self._witness.fileno()

    def touched(self) -> bool:
        return self._witness is None or self._witness.touched()

    def close(self) -> None:
        if self._witness:
            self._witness.close()
        self._witness = None

    def _removals(self) -> list[_Reading]:
        # A table with no chain of ours may be huge, or unreadable, and is none of our business.
        if not self._is_legacy and not any_chain_mentions(self._frame.chain, "KDNAT-"):
            return []
        try:
            return [reading for reading in self._read([], _EVERY_TABLE) if reading.edit]
        except UnavailableError as error:
            if self._is_legacy:
                raise
            raise KernelError(f"our chains are there, but {error}") from error

    def _read(self, trees: list[Tree], places: list[tuple[int, str]]) -> Iterator[_Reading]:
        for family, table in places:
            try:
                saved = self._tools[family].read(table)
            except KernelError:
                if (family, table) in self._needed:
                    raise
                continue  # IPv6 may be off, and that is nobody's concern unless it was asked for
            found = rules.ours(saved, self._frame)
            is_wanted = trees and (family, table) in self._needed
            wanted = _layout(self._frame, family, table, trees) if is_wanted else Layout()
            edit = restore.edit_between(saved, found, wanted)
            yield _Reading(family, table, found, wanted, edit, restore.overtaken(saved, edit))

    def _apply(self, reading: _Reading, trees: list[Tree]) -> None:
        family, table, found, _, edit, _ = reading
        try:
            if edit:
                self._commit(family, table, edit.lines())
        except TooLargeError:
            by_root = {tree.root: tree.chains for tree in trees if (tree.family, "nat") == (family, table)}
            root, nodes_root = self._frame.chain, rules.nodes_chain(self._frame.chain)
            nodes, rest = by_root.get(nodes_root, {}), dataclasses.replace(edit, rewrite=dict(edit.rewrite))
            first = Edit({name: rest.rewrite.pop(name) for name in edit.rewrite if name in nodes})
            stages = [*restore.stages(first, found, nodes, nodes_root)] if first else []
            for lines in filter(None, [*stages, *restore.stages(rest, found, by_root.get(root, {}), root)]):
                self._commit(family, table, lines)

    def _commit(self, family: int, table: str, lines: list[str]) -> None:
        self._tools[family].write(restore.script(table, lines))
        if self._witness:
            self._witness.wrote()


def _describe(readings: list[_Reading]) -> Difference:
    difference = Difference()
    for reading in readings:
        difference.extend(restore.describe(reading.edit, reading.found, reading.wanted))
    return difference
