"""`kubeletdnat plan`."""

from collections import Counter
from collections.abc import Iterator, Sequence

from chains.addresses import Destination
from kubeletdnat.cli import documents, once
from kubeletdnat.cli.terminal import Cell, columns, print_json, print_lines, read_cluster
from kubeletdnat.config import Config
from kubeletdnat.doctor.findings import count
from kubeletdnat.host import forwarding, routes
from kubeletdnat.observe.explain import Entry, NodeDiff, by_node
from kubeletdnat.sync import Preview, Sync

THERE_ARE_CHANGES = 3
_MARKS = {"add": ("+", "green"), "change": ("~", "yellow"), "remove": ("-", "red")}

# A change other than a translation: its kind, its action, and what it is about.
_Other = tuple[str, str, str]


def main(config: Config) -> int:
    sync = once.prepare(config, read_cluster(config))
    preview = sync.preview()
    nodes, others = by_node(preview.rules.translations, sync.plan), list(_others(preview, sync))
    if config.output == "json":
        print_json(_document(sync, nodes, others))
    else:
        print_lines(_lines(sync, nodes, others))
    return THERE_ARE_CHANGES if config.exit_code and preview else 0


def _action(entry: Entry) -> str:
    return "add" if entry.before is None else "remove" if entry.after is None else "change"


def _others(preview: Preview, sync: Sync) -> Iterator[_Other]:
    yield from (("interface", "change", what) for what in preview.link)
    yield from (("fixed rules", "add", rule) for rule in preview.rules.missing)
    yield from (("fixed rules", "remove", rule) for rule in preview.rules.surplus)
    if preview.rules.rearranged:
        yield "fixed rules", "change", "the order of the translations, or the chains that hold them"
    for action, changed in zip(("add", "remove"), preview.routes, strict=True):
        yield from (
            ("routes", action, text)
            for text in sorted(routes.describe(r, sync.network.routes.link) for r in changed)
        )
    for setting in preview.peers.write:
        action = "change" if setting.key in sync.live_peers else "add"
        yield (
            "peers",
            action,
            f"{sync.plan.peers[setting.key].name}: {', '.join(sorted(map(str, setting.allowed)))}",
        )
    for key in preview.peers.remove:
        yield (
            "peers",
            "remove",
            ", ".join(sorted(map(str, sync.live_peers[key].allowed))) or "one with no prefix",
        )
    yield from (("sysctls", "change", f"{forwarding.dotted(name)} = 1") for name in preview.forwarding)
    yield from (("other backends", "remove", f"our rules in {name}") for name in preview.leftovers)


def _document(sync: Sync, nodes: list[NodeDiff], others: list[_Other]) -> dict[str, object]:
    return {
        "backend": sync.backend.name,
        "changed": bool(nodes or others),
        "translations": [
            {
                "action": _action(entry),
                **documents.destination(entry.destination),
                "before": entry.before,
                "after": entry.after,
                "node": diff.node,
                "field": entry.field or None,
            }
            for diff in nodes
            for entry in diff.entries
        ],
        "fields": {diff.node: diff.fields for diff in nodes if diff.fields},
        "other": [{"kind": kind, "action": action, "detail": text} for kind, action, text in others],
        "refusedRoutes": sync.network.refusals,
        "problems": [
            {"node": name, **documents.problem(problem)}
            for name, problems in sorted(sync.plan.problems.items())
            for problem in problems
        ],
    }


def _lines(sync: Sync, nodes: list[NodeDiff], others: list[_Other]) -> Iterator[Sequence[Cell]]:
    for diff in nodes:
        yield [(f"node {diff.node}" if diff.node else "nodes that are gone", "bold")]
        yield from ([(f"    {field}", "cyan")] for field in diff.fields)
        yield from columns(
            [[_marked(_action(entry), _arrow(entry)), (entry.field, "dim")] for entry in diff.entries], "  "
        )
    for heading in dict.fromkeys(kind for kind, _, _ in others):
        yield [(heading, "bold")]
        yield from (["  ", _marked(action, text)] for kind, action, text in others if kind == heading)
    remarks = [f"route refused: {conflict}" for conflict in sync.network.refusals] + [
        f"{name}: {problem}" for name, problems in sorted(sync.plan.problems.items()) for problem in problems
    ]
    if remarks:
        yield [("problems", "bold")]
        yield from ([(f"  ! {remark}", "magenta")] for remark in remarks)
    actions = Counter(
        [*(_action(entry) for diff in nodes for entry in diff.entries), *(action for _, action, _ in others)]
    )
    summary = ", ".join(f"{actions[action]} to {action}" for action in _MARKS) if actions else "No changes"
    if actions or remarks:
        yield []
    yield [(f"{summary}.", "bold"), f" {count(len(sync.plan.translations), 'rule')} on {sync.backend.name}."]


def _marked(action: str, text: str) -> Cell:
    mark, colour = _MARKS[action]
    return f"{mark} {text}", colour


def _arrow(entry: Entry) -> str:
    before, after = (
        None if to is None else Destination(to, entry.destination.port) for to in (entry.before, entry.after)
    )
    return f"{entry.destination} -> {after or before}" + (f" (was {before})" if before and after else "")
