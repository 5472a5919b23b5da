"""Our table in nft's language, spelled as `nft list` prints it."""

from collections.abc import Iterable

from chains.addresses import ANY_PORT, Address, Destination, spell
from chains.nftables import layout
from chains.nftables.layout import DNAT_PRIORITY as DNAT_PRIORITY
from chains.nftables.layout import SNAT_PRIORITY as SNAT_PRIORITY
from chains.nftables.layout import TABLE as TABLE
from chains.nftables.layout import map_name as map_name
from chains.ruleset import Changes, Frame, Nodes, Translations, is_refusal

# A block is a map or a chain: its heading, and the lines between its braces.
Blocks = dict[str, list[str]]


def maps(frame: Frame) -> Blocks:
    return {each.heading: [each.text] for each in layout.sets(frame)}


def chains(frame: Frame) -> Blocks:
    return {each.heading: [each.text, *(rule.text for rule in each.rules)] for each in layout.chains(frame)}


def _key(destination: Destination) -> str:
    address = spell(destination.address)
    return address if destination.port == ANY_PORT else f"{address} . {destination.port}"


def element(destination: Destination, to: Address) -> str:
    return f"{_key(destination)} : {spell(to)}"


def declare(table: str, blocks: Blocks) -> str:
    body = "\n".join(
        f"\t{heading} {{\n" + "".join(f"\t\t{line}\n" for line in lines) + "\t}\n"
        for heading, lines in blocks.items()
    )
    return f"table inet {table} {{\n{body}}}\n"


def destroy(table: str) -> str:
    """Delete the table whether it exists or not. nft has a word for this only from 1.0.8."""
    return f"add table inet {table}\ndelete table inet {table}\n"


def add(table: str, translations: Iterable[tuple[Destination, Address]]) -> str:
    return _commands("add", table, (_entry(key, to) for key, to in translations))


def _entry(destination: Destination, to: Address) -> tuple[str, str]:
    """The set that holds a translation, and its element there."""
    if is_refusal(to):
        return layout.refused_name(to.version), _key(destination)
    return map_name(to.version), element(destination, to)


def update(changes: Changes) -> str:
    """Not `add`, which commits nothing where another writer was first. We would count that commit as ours."""
    old = ((_entry(key, before)[0], _key(key)) for key, (before, _) in changes.items() if before is not None)
    new = (_entry(key, after) for key, (_, after) in changes.items() if after is not None)
    return _commands("delete", TABLE, old) + _commands("create", TABLE, new)


def _commands(verb: str, table: str, items: Iterable[tuple[str, str]]) -> str:
    by_set: dict[str, list[str]] = {}
    for name, text in items:
        by_set.setdefault(name, []).append(text)
    return "".join(
        f"{verb} element inet {table} {name} {{\n\t" + ",\n\t".join(texts) + "\n}\n"
        for name, texts in by_set.items()
    )


def whole_table(frame: Frame, translations: Translations, nodes: Nodes = ()) -> str:
    """A script for `nft -f` that puts the table in place of whatever was there."""
    ordered = sorted(translations.items(), key=lambda item: item[0].sort_key())
    text = destroy(TABLE) + declare(TABLE, maps(frame) | chains(frame)) + add(TABLE, ordered)
    for n in frame.pod_families:
        if listed := ",\n\t".join(map(spell, sorted((one for one in nodes if one.version == n), key=int))):
            text += f"add element inet {TABLE} {layout.set_name(n)} {{\n\t{listed}\n}}\n"
    return text
