"""Reading our table from the kernel, and comparing it with what should be there.

Every question names the table, so that other programs' rules cost nothing.
"""

from collections.abc import Mapping
from typing import NamedTuple

from chains.netlink import decode, each_attribute
from chains.nftables import elements, layout, node_sets, objects
from chains.nftables.attributes import UNSET, agrees, text_in
from chains.nftables.channel import CHAINS, IN_TABLE, RULES, SETS, TABLES, Channel
from chains.nftables.commands import EXPRESSIONS, IN_CHAIN
from chains.nftables.expressions import NAME
from chains.nftables.layout import TABLE
from chains.nftables.listing import compare_blocks
from chains.nftables.script import Blocks
from chains.nftables.statements import Statement
from chains.ruleset import Difference, Frame, Nodes, Translations

_TABLE_FLAGS, _TABLE_OBJECTS = 2, 3
_FLAG_NAMES = {1: "dormant", 2: "owner", 4: "persist"}
_RULE_HANDLE, _RULE_COMMENT = 3, 7
_SET_HANDLE = 16


class Reading(NamedTuple):
    is_live: bool  # maps alone see no packets
    difference: Difference


def read(
    channel: Channel, frame: Frame, translations: Translations, nodes: Nodes, words: Mapping[int, str]
) -> Reading:
    """`words` may say, by handle, how nft prints what is not ours."""
    blocks: Blocks = {}
    found, sets = {}, {}
    if table := channel.get(TABLES, {IN_TABLE: TABLE}):
        sets = {
            text_in(decode(each)[objects.SET_NAME]): each for each in channel.dump(SETS, {IN_TABLE: TABLE})
        }
        blocks = _sets(sets, frame) | _chains(channel, frame, words)
        blocks |= _rest(decode(table), blocks, words)
        found = {name: elements.read(channel, name) for name in elements.HOLDERS if name in sets}
    difference = compare_blocks(blocks, frame)
    difference.extend(elements.compare(found, translations))
    difference.extend(node_sets.compare(channel, frame, nodes, sets))
    return Reading(any(heading.startswith("chain ") for heading in blocks), difference)


def _sets(found: dict[str, bytes], frame: Frame) -> Blocks:
    wanted, blocks = {each.name: each for each in layout.sets(frame)}, {}
    for name, held in found.items():
        ours = wanted.get(name)
        if ours and agrees(ours.attributes(), held):
            blocks[ours.heading] = [ours.text]
        else:
            handle = int.from_bytes(decode(held).get(_SET_HANDLE, b""))
            blocks[ours.heading if ours else f"set {name}"] = [f"another declaration # handle {handle}"]
    return blocks


def _chains(channel: Channel, frame: Frame, words: Mapping[int, str]) -> Blocks:
    """Asks for each by name: a dump of chains would cover every table."""
    wanted = {chain.name: chain.rules for chain in layout.chains(frame)}
    lines: dict[str, list[str]] = {name: [] for name in wanted}
    for rule in channel.dump(RULES, {IN_TABLE: TABLE}):
        name = text_in(decode(rule)[IN_CHAIN])
        lines.setdefault(name, []).append(_rule(rule, wanted.get(name, []), words))
    return {
        f"chain {name}": [*_declaration(name, decode(chain)), *rules]
        for name, rules in lines.items()
        if (chain := channel.get(CHAINS, {IN_TABLE: TABLE, objects.CHAIN_NAME: name}))
    }


def _declaration(name: str, chain: dict[int, bytes]) -> list[str]:
    if objects.HOOK not in chain:
        return []
    hook = {kind: int.from_bytes(value, signed=True) for kind, value in each_attribute(chain[objects.HOOK])}
    where = dict(enumerate(objects.HOOKS)).get(hook[objects.HOOK_NUMBER], "ingress")
    policy = "accept" if agrees(objects.ACCEPT, chain[objects.POLICY]) else "drop"
    kind = text_in(chain[objects.CHAIN_TYPE])
    return [objects.Chain(name, kind, where, hook[objects.PRIORITY], [], policy).text]


def _rule(found: bytes, wanted: list[Statement], words: Mapping[int, str]) -> str:
    for rule in wanted:
        if agrees({EXPRESSIONS: rule.expressions, _RULE_COMMENT: UNSET}, found):
            return rule.text
    held = decode(found)
    handle = int.from_bytes(held[_RULE_HANDLE])
    if handle in words and all(words[handle] != rule.text for rule in wanted):
        return words[handle]
    names = (text_in(decode(each)[NAME]) for _, each in each_attribute(held.get(EXPRESSIONS, b"")))
    return f"a rule of [{' '.join(names)}] # handle {handle}"


def _rest(table: dict[int, bytes], seen: Blocks, words: Mapping[int, str]) -> Blocks:
    """The table's flags. It also counts its objects, which gives away those that we did not ask for."""
    flags = int.from_bytes(table.get(_TABLE_FLAGS, b""))
    lines = [f"flags {name}" for bit, name in _FLAG_NAMES.items() if flags & bit]
    if (unseen := int.from_bytes(table[_TABLE_OBJECTS]) - len(seen)) > 0:
        headings = (text.removesuffix(" {") for text in words.values() if text.endswith(" {"))
        named = [heading for heading in headings if heading.startswith("chain ") and heading not in seen]
        lines += named or [f"chains or other objects that are not ours: {unseen}"]
    return {"table": lines} if lines else {}
