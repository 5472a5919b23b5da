"""Putting our table into the kernel, and keeping it there."""

import itertools

from chains.commits import CommitWitness
from chains.errors import KernelError, TooLargeError, UnavailableError
from chains.nfnetlink import inet_tables_among
from chains.nftables import listing, script
from chains.nftables.elements import MOST_CHANGES, ElementWriter
from chains.nftables.library import Context
from chains.nftables.script import TABLE
from chains.ruleset import Changes, Difference, Frame, Translations

# Carries the packets while the real table is loaded in stages.
SPARE_TABLE = f"{TABLE}-spare"
# Fits the netlink buffer of a user namespace, and keeps the library's memory small.
_STAGE_ELEMENTS = 1000


class Nftables:
    name = "nftables"
    runs_tools = False

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self._context: Context | None = None
        self._elements: ElementWriter | None = None
        self._witness: CommitWitness | None = None

    def check(self) -> None:
        self._nft().check(script.whole_table(self._frame, {}))

    def holds_rules(self) -> bool:
        return bool(inet_tables_among(TABLE, SPARE_TABLE))

    def compare(self, translations: Translations) -> Difference:
        return self._read(translations)[1]

    def replace(self, translations: Translations) -> Difference:
        if self._witness:
            self._witness.trust()
        is_live, difference = self._read(translations)
        if not is_live:
            self._load(TABLE, translations, replacing=SPARE_TABLE)
        elif difference:
            try:
                if difference.missing or difference.surplus:
                    self._commit(script.destroy(SPARE_TABLE) + script.whole_table(self._frame, translations))
                else:
                    self.update(difference.translations)
            except TooLargeError:
                # Neither a table nor a map can be renamed, so the way back is a second load.
                self._load(SPARE_TABLE, translations, replacing=TABLE)
                self._load(TABLE, translations, replacing=SPARE_TABLE)
        return difference

    def update(self, changes: Changes) -> None:
        if len(changes) > MOST_CHANGES:
            self._commit(script.update(changes))
        else:
            self._elements = self._elements or ElementWriter()
            self._elements.commit(changes)
            self._count_commit()

    def remove(self) -> bool:
        if tables := inet_tables_among(TABLE, SPARE_TABLE):
            try:
                self._commit("".join(map(script.destroy, tables)))
            except UnavailableError as error:
                raise KernelError(f"our table is there, but {error}") from error
        return bool(tables)

    def watch(self) -> int:
        self._witness = CommitWitness([TABLE, SPARE_TABLE])
        return self._witness.fileno()

    def touched(self) -> bool:
        return self._witness is None or self._witness.touched()

    def close(self) -> None:
        for resource in (self._context, self._elements, self._witness):
            if resource:
                resource.close()
        self._context = self._elements = self._witness = None

    def _nft(self) -> Context:
        self._context = self._context or Context()
        return self._context

    def _read(self, translations: Translations) -> tuple[bool, Difference]:
        """Whether our table sees packets, and how it differs."""
        tables = inet_tables_among(TABLE, SPARE_TABLE)
        found = listing.Listing()
        if TABLE in tables:
            found = listing.parse(self._nft().run(f"list table inet {TABLE}"))
        difference = listing.compare(found, self._frame, translations)
        if SPARE_TABLE in tables:
            difference.surplus.append(f"table inet {SPARE_TABLE}")
        return found.is_live(), difference

    def _load(self, table: str, translations: Translations, replacing: str) -> None:
        """Fill the maps while no chain uses them. The last transaction switches the packets over."""
        items = iter(translations.items())
        step = script.destroy(table) + script.declare(table, script.maps(self._frame))
        step += script.add(table, itertools.islice(items, _STAGE_ELEMENTS))
        while following := script.add(table, itertools.islice(items, _STAGE_ELEMENTS)):
            self._commit(step)
            step = following
        self._commit(step + script.declare(table, script.chains(self._frame)) + script.destroy(replacing))

    def _commit(self, transaction: str) -> None:
        self._nft().run(transaction)
        self._count_commit()

    def _count_commit(self) -> None:
        if self._witness:
            self._witness.wrote()
