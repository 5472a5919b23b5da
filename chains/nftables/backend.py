"""Putting our table into the kernel, and keeping it there."""

import itertools
from collections.abc import Iterable

from chains.commits import CommitWitness
from chains.errors import TooLargeError
from chains.nfnetlink import inet_tables_among
from chains.nftables import commands, elements, layout, reading, tool
from chains.nftables.channel import Channel, Command
from chains.nftables.layout import SPARE_TABLE, TABLE
from chains.ruleset import Changes, Difference, Frame, NodeChanges, Nodes, Translations

# Fits the netlink buffer of a user namespace.
_STAGE_ELEMENTS = 1000


class Nftables:
    name = "nftables"

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self._channel: Channel | None = None
        self._witness: CommitWitness | None = None

    def reframe(self, frame: Frame) -> None:
        self._frame = frame

    def check(self) -> None:
        self._kernel().rehearse(self._whole_table({}, ()))

    def holds_rules(self) -> bool:
        return bool(inet_tables_among(TABLE, SPARE_TABLE))

    def compare(self, translations: Translations, nodes: Nodes = ()) -> Difference:
        _, difference = reading.read(self._kernel(), self._frame, translations, nodes, {})
        # Only nft can put a stranger's rule into words. A repair does not wait for that.
        if difference.surplus and (words := tool.words_by_handle(TABLE)):
            _, difference = reading.read(self._kernel(), self._frame, translations, nodes, words)
        return difference

    def replace(self, translations: Translations, nodes: Nodes = ()) -> Difference:
        if self._witness:
            self._witness.trust()
        is_live, difference = reading.read(self._kernel(), self._frame, translations, nodes, {})
        if not is_live:
            self._load(TABLE, translations, nodes, replacing=SPARE_TABLE)
        elif difference:
            try:
                if difference.missing or difference.surplus:
                    self._commit([*commands.destroy(SPARE_TABLE), *self._whole_table(translations, nodes)])
                else:
                    self.update(difference.translations)
            except TooLargeError:
                # Neither a table nor a map can be renamed, so the way back is a second load.
                self._load(SPARE_TABLE, translations, nodes, replacing=TABLE)
                self._load(TABLE, translations, nodes, replacing=SPARE_TABLE)
        return difference

    def update(self, changes: Changes, nodes: NodeChanges | None = None) -> None:
        if changes or nodes:
            self._commit([*elements.update(changes), *elements.update_nodes(TABLE, self._frame, nodes or {})])

    def remove(self) -> bool:
        if tables := inet_tables_among(TABLE, SPARE_TABLE):
            self._commit(command for table in tables for command in commands.destroy(table))
        return bool(tables)

    def watch(self) -> int:
        self._witness = CommitWitness([TABLE, SPARE_TABLE])
        return self._witness.fileno()

    def touched(self) -> bool:
        return self._witness is None or self._witness.touched()

    def close(self) -> None:
        for resource in (self._channel, self._witness):
            if resource:
                resource.close()
        self._channel = self._witness = None

    def _kernel(self) -> Channel:
        self._channel = self._channel or Channel()
        return self._channel

    def _whole_table(self, translations: Translations, nodes: Nodes) -> list[Command]:
        return [
            *commands.begin(TABLE, layout.sets(self._frame)),
            *elements.add(TABLE, translations.items()),
            *elements.update_nodes(TABLE, self._frame, dict.fromkeys(nodes, True)),
            *commands.hook(TABLE, layout.chains(self._frame)),
        ]

    def _load(self, table: str, translations: Translations, nodes: Nodes, replacing: str) -> None:
        """Fill the maps while no chain uses them. The last transaction switches the packets over."""
        items = iter(translations.items())
        step = [*commands.begin(table, layout.sets(self._frame))]
        step += elements.add(table, itertools.islice(items, _STAGE_ELEMENTS))
        while following := [*elements.add(table, itertools.islice(items, _STAGE_ELEMENTS))]:
            self._commit(step)
            step = following
        for command in elements.update_nodes(table, self._frame, dict.fromkeys(nodes, True)):
            self._commit(step)
            step = [command]
        self._commit([*step, *commands.hook(table, layout.chains(self._frame)), *commands.destroy(replacing)])

    def _commit(self, transaction: Iterable[Command]) -> None:
        self._kernel().commit(transaction)
        if self._witness:
            self._witness.wrote()
