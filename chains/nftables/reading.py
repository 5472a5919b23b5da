"""Reading our table from the kernel, and comparing it with what should be there.

Every question names the table, so that other programs' rules cost nothing.
"""

from collections.abc import Mapping

from chains.netlink import decode, each_attribute
from chains.nftables import elements, layout, objects
from chains.nftables.attributes import UNSET, agrees, text_in
from chains.nftables.channel import CHAINS, IN_TABLE, RULES, SETS, TABLES, Channel
from chains.nftables.commands import EXPRESSIONS, IN_CHAIN
from chains.nftables.expressions import NAME
from chains.nftables.layout import SPARE_TABLE, TABLE, Blocks
from chains.nftables.statements import Statement
from chains.ruleset import Balancer, Difference, FixedRule, Frame, Nodes, Purpose, Translations, closed_port

_TABLE_FLAGS, _TABLE_OBJECTS = 2, 3
_FLAG_NAMES = {1: "dormant", 2: "owner", 4: "persist"}
_RULE_HANDLE, _RULE_COMMENT = 3, 7
_SET_HANDLE = 16
# By these we know the rules for a balancer that we have not heard of: their chain, and their expressions.
_FLOW_SHAPES = [
    (chain, [each[NAME] for each in rule.expressions])
    for chain, rule in layout.flow_rules(Balancer(closed_port(4), range(1, 3), 1)).items()
]


def read(
    channel: Channel, frame: Frame, translations: Translations, nodes: Nodes, words: Mapping[int, str]
) -> tuple[bool, Difference]:
    """Whether the table has a chain, as maps alone see no packets; and how it differs.

    `words` may say, by handle, how nft prints what is not ours.
    """
    blocks: Blocks = {}
    found = {}
    if table := channel.get(TABLES, {IN_TABLE: TABLE}):
        sets = {
            text_in(decode(each)[objects.SET_NAME]): each for each in channel.dump(SETS, {IN_TABLE: TABLE})
        }
        blocks = _sets(sets, frame) | _chains(channel, frame, words)
        blocks |= _rest(decode(table), blocks, words)
        ours = [*elements.HOLDERS, *map(layout.set_name, frame.pod_families)]
        found = {name: elements.read(channel, name) for name in ours if name in sets}
    difference = _compare(blocks, layout.blocks(frame))
    difference.extend(elements.compare(found, translations))
    for family in frame.pod_families:
        difference.extend(elements.compare_nodes(found, family, nodes))
    if channel.get(TABLES, {IN_TABLE: SPARE_TABLE}):
        difference.surplus.append(FixedRule(f"table inet {SPARE_TABLE}"))
    return any(heading.startswith("chain ") for heading in blocks), difference


def _compare(found: Blocks, wanted: Blocks) -> Difference:
    difference = Difference()
    for heading in wanted | found:
        want, have = wanted.get(heading, []), found.get(heading, [])
        wanted_texts, found_texts = [line.text for line in want], [line.text for line in have]
        missing = [line for line in want if line.text not in found_texts]
        surplus = [line for line in have if line.text not in wanted_texts]
        if not (missing or surplus) and (found_texts != wanted_texts or heading not in wanted):
            surplus = [FixedRule("(doubled or reordered rules)" if have else "(empty)")]
        difference.missing += [line._replace(text=f"{heading}: {line}") for line in missing]
        difference.surplus += [line._replace(text=f"{heading}: {line}") for line in surplus]
    return difference


def _sets(found: dict[str, bytes], frame: Frame) -> Blocks:
    wanted, blocks = {each.name: each for each in layout.sets(frame)}, {}
    for name, held in found.items():
        ours = wanted.get(name)
        if ours and agrees(ours.attributes(), held):
            blocks[ours.heading] = [FixedRule(ours.text)]
        else:
            handle = int.from_bytes(decode(held).get(_SET_HANDLE, b""))
            heading = ours.heading if ours else f"set {name}"
            blocks[heading] = [FixedRule(f"another declaration # handle {handle}")]
    return blocks


def _chains(channel: Channel, frame: Frame, words: Mapping[int, str]) -> Blocks:
    """Asks for each by name: a dump of chains would cover every table."""
    wanted = {chain.name: chain.rules for chain in layout.chains(frame)}
    lines: dict[str, list[FixedRule]] = {name: [] for name in wanted}
    for rule in channel.dump(RULES, {IN_TABLE: TABLE}):
        name = text_in(decode(rule)[IN_CHAIN])
        lines.setdefault(name, []).append(_rule(rule, name, wanted.get(name, []), words))
    return {
        f"chain {name}": [*_declaration(name, decode(chain)), *rules]
        for name, rules in lines.items()
        if (chain := channel.get(CHAINS, {IN_TABLE: TABLE, objects.CHAIN_NAME: name}))
    }


def _declaration(name: str, chain: dict[int, bytes]) -> list[FixedRule]:
    if objects.HOOK not in chain:
        return []
    hook = {kind: int.from_bytes(value, signed=True) for kind, value in each_attribute(chain[objects.HOOK])}
    where = dict(enumerate(objects.HOOKS)).get(hook[objects.HOOK_NUMBER], "ingress")
    policy = "accept" if agrees(objects.ACCEPT, chain[objects.POLICY]) else "drop"
    kind = text_in(chain[objects.CHAIN_TYPE])
    text = objects.Chain(name, kind, where, hook[objects.PRIORITY], [], policy=policy).text
    return [FixedRule(text, Purpose.FLOW if name == layout.FLOWS else None, is_declaration=True)]


def _rule(found: bytes, chain: str, wanted: list[Statement], words: Mapping[int, str]) -> FixedRule:
    for rule in wanted:
        if agrees({EXPRESSIONS: rule.expressions, _RULE_COMMENT: UNSET}, found):
            return FixedRule(rule.text)
    held = decode(found)
    handle = int.from_bytes(held[_RULE_HANDLE])
    names = [text_in(decode(each)[NAME]) for _, each in each_attribute(held.get(EXPRESSIONS, b""))]
    purpose = Purpose.FLOW if (chain, names) in _FLOW_SHAPES else None
    if handle in words and all(words[handle] != rule.text for rule in wanted):
        return FixedRule(words[handle], purpose)
    return FixedRule(f"a rule of [{' '.join(names)}] # handle {handle}", purpose)


def _rest(table: dict[int, bytes], seen: Blocks, words: Mapping[int, str]) -> Blocks:
    """The table's flags. It also counts its objects, which gives away those that we did not ask for."""
    flags = int.from_bytes(table.get(_TABLE_FLAGS, b""))
    lines = [f"flags {name}" for bit, name in _FLAG_NAMES.items() if flags & bit]
    if (unseen := int.from_bytes(table[_TABLE_OBJECTS]) - len(seen)) > 0:
        headings = (text.removesuffix(" {") for text in words.values() if text.endswith(" {"))
        named = [heading for heading in headings if heading.startswith("chain ") and heading not in seen]
        lines += named or [f"chains or other objects that are not ours: {unseen}"]
    return {"table": list(map(FixedRule, lines))} if lines else {}
