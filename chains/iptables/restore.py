"""From what a table has and what it should have, to input for `iptables-restore --noflush`."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from chains.iptables import rules
from chains.iptables.rules import Hook, Layout
from chains.iptables.save import Chains
from chains.ruleset import Difference, FixedRule, Purpose, changes_between

# A user namespace's netlink buffer takes about 430 rules.
_STAGE_LINES = 250


@dataclass
class Edit:
    """One transaction on one table. False when there is nothing to do."""

    rewrite: Chains = field(default_factory=dict)
    delete: list[str] = field(default_factory=list)
    unhook: list[Hook] = field(default_factory=list)
    hook: list[Hook] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.rewrite or self.delete or self.unhook or self.hook)

    def lines(self) -> list[str]:
        return [
            *_empty([*self.rewrite, *self.delete]),
            *(f"-D {chain} {rule}" for chain, rule in self.unhook),
            *(f"-{'A' if rules.goes_last(rule) else 'I'} {chain} {rule}" for chain, rule in self.hook),
            *_append(self.rewrite),
            *(f"-X {name}" for name in self.delete),
        ]


def script(table: str, lines: Iterable[str]) -> str:
    return "\n".join([f"*{table}", *lines, "COMMIT", ""])


def whole_table(table: str, layout: Layout) -> str:
    """The layout as iptables-save would list it, for a table that has none of it yet."""
    chains = dict(sorted(layout.chains.items()))
    return script(
        table, [*_empty(chains), *(f"-A {at} {rule}" for at, rule in layout.hooks), *_append(chains)]
    )


def edit_between(saved: Chains, found: Layout, wanted: Layout) -> Edit:
    """Only chains that differ are written. `found` is our part of the `saved` table."""
    edit = Edit({name: lines for name, lines in wanted.chains.items() if found.chains.get(name) != lines})
    edit.unhook = [hook for hook in found.hooks if hook not in wanted.hooks or found.hooks.count(hook) > 1]
    edit.hook = [
        hook for hook in wanted.hooks if hook in edit.unhook or hook[1] not in saved.get(hook[0], ())
    ]
    if obsolete := [name for name in found.chains if name not in wanted.chains]:
        pinned = {
            rules.jump_target(rule)
            for name, lines in saved.items()
            if name not in found.chains
            for rule in lines
            if (name, rule) not in found.hooks
        }
        # A chain that somebody else jumps to cannot go without their rule, so it is only emptied.
        edit.rewrite |= {name: [] for name in obsolete if name in pinned and found.chains[name]}
        edit.delete = [name for name in obsolete if name not in pinned]
    return edit


def overtaken(saved: Chains, edit: Edit) -> list[Hook]:
    """Our hooks that should go last, if another program has appended a rule since."""
    chain = saved.get("POSTROUTING", [])
    hooks = [("POSTROUTING", rule) for rule in chain if rules.goes_last(rule)]
    is_last = all(map(rules.goes_last, chain[len(chain) - len(hooks) :]))
    return [] if is_last else [hook for hook in hooks if hook not in edit.unhook]


def describe(edit: Edit, found: Layout, wanted: Layout) -> Difference:
    """What the edit mends. A translation that only moves to another chain is not a changed one."""
    old = _count({name: found.chains.get(name, []) for name in [*edit.rewrite, *edit.delete]}, edit.unhook)
    new = _count(edit.rewrite, edit.hook)
    difference = Difference()
    before, after = {}, {}
    for chain, rule in old - new:
        if (translation := rules.parse_translation(rule)) and (chain, rule) not in new:
            before[translation[0]] = translation[1]
        elif rules.parse_branch(rule):
            difference.rearranged = True
        else:
            purpose = Purpose.FLOW if rules.is_of_a_flow(chain, rule) else None
            difference.surplus.append(FixedRule(f"-A {chain} {rule}" if chain else rule, purpose))
    for chain, rule in new - old:
        if translation := rules.parse_translation(rule):
            after[translation[0]] = translation[1]
        elif network := rules.parse_branch(rule):
            difference.rearranged = True
            if rules.jump_target(rule) not in edit.rewrite:
                difference.unlinked.append(network)
        else:
            # All else that a tree holds masquerades what goes to a node.
            meaning = wanted.meanings.get((chain, rule), FixedRule(rule, Purpose.MASQUERADE))
            difference.missing.append(meaning._replace(text=f"-A {chain} {rule}"))
    difference.translations = changes_between(before, after)
    difference.rearranged |= bool(edit) and not difference
    return difference


def _count(chains: Chains, hooks: list[Hook]) -> Counter[Hook]:
    """Rules with their chain. A translation has none, since any chain of the tree may hold it."""
    listed = [
        ("" if " -j DNAT " in rule and not name.endswith(("-remote", "-flows")) else name, rule)
        for name, lines in chains.items()
        for rule in lines
    ]
    return Counter(listed + hooks)


def stages(edit: Edit, found: Layout, tree: Chains, root: str) -> Iterator[list[str]]:
    """The edit as many small transactions. Packets meet the old rules until one of them, then the new.

    A copy of the `tree` carries the packets while the chains with the real names are rewritten.
    """
    frame = Edit(
        {name: lines for name, lines in edit.rewrite.items() if name not in tree}, [], edit.unhook, edit.hook
    )
    if root not in found.chains or not tree:
        yield from _in_batches([*_empty(tree), *_append(tree)])
        yield frame.lines()
        yield from _in_batches(Edit(delete=edit.delete).lines())
        return

    # An interrupted load may have left its own copy in the packet path.
    names = (f"{rules.prefix(root)}spare{number}" for number in itertools.count())
    spare = dict(zip(tree, (name for name in names if name not in found.chains), strict=False))
    copy = {spare[name]: [_retarget(rule, spare) for rule in lines] for name, lines in tree.items()}
    yield from _in_batches([*_empty(copy), *_append(copy)])

    detour = f"-j {spare[root]}"
    frame.rewrite[root] = [detour]
    yield frame.lines()

    branches = {name: lines for name, lines in edit.rewrite.items() if name in tree and name != root}
    yield from _in_batches(
        [
            *_empty([*branches, *edit.delete]),
            *_append(branches | {root: tree[root]}),
            f"-D {root} {detour}",
            *Edit(delete=[*copy, *edit.delete]).lines(),
        ]
    )


def _retarget(rule: str, names: dict[str, str]) -> str:
    target = rules.jump_target(rule)
    return rule.removesuffix(target) + names[target] if target in names else rule


def _in_batches(lines: list[str]) -> Iterator[list[str]]:
    return (lines[start : start + _STAGE_LINES] for start in range(0, len(lines), _STAGE_LINES))


def _empty(names: Iterable[str]) -> list[str]:
    """Declaring a chain creates it, or flushes it if it exists."""
    return [f":{name} - [0:0]" for name in names]


def _append(chains: Chains) -> list[str]:
    return [f"-A {name} {rule}" for name, lines in chains.items() for rule in lines]
