"""`kubeletdnat plan`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from chains.addresses import Destination
from chains.ruleset import is_refusal
from kubeletdnat.cli import documents
from kubeletdnat.cli.terminal import Cell, columns, print_json, print_lines, read_cluster
from kubeletdnat.config import Config
from kubeletdnat.doctor.findings import count
from kubeletdnat.doctor.inspection import Inspection, inspect_all
from kubeletdnat.host import routes, sysctls
from kubeletdnat.plan.explain import NodeDiff, TranslationDiff, by_node
from kubeletdnat.plan.gateways import Lane

THERE_ARE_CHANGES = 3
_MARKS = {"add": ("+", "green"), "change": ("~", "yellow"), "remove": ("-", "red")}

# A change other than a translation: its kind, its action, and what it is about.
_Other = tuple[str, str, str]


def main(config: Config) -> int:
    seen = inspect_all(config, read_cluster(config), steers=True)
    nodes, others = by_node(seen.whole_drift.rules.translations, seen.desired, config), list(_others(seen))
    if config.output == "json":
        print_json(_document(seen, nodes, others))
    else:
        print_lines(_lines(seen, nodes, others))
    return THERE_ARE_CHANGES if config.exit_code and seen.whole_drift else 0


def _action(entry: TranslationDiff) -> str:
    return "add" if entry.before is None else "remove" if entry.after is None else "change"


def _others(seen: Inspection) -> Iterator[_Other]:
    desired, drift = seen.desired, seen.whole_drift
    yield from (("interface", "change", what) for what in drift.link)
    yield from (("fixed rules", "add", rule.text) for rule in drift.rules.missing)
    yield from (("fixed rules", "remove", rule.text) for rule in drift.rules.surplus)
    for dialled in sorted(drift.rules.translations, key=Destination.sort_key):
        before, after = drift.rules.translations[dialled]
        if is_refusal(before) or is_refusal(after):
            yield "refusals", "add" if is_refusal(after) else "remove", str(dialled)
    if drift.rules.rearranged:
        yield "fixed rules", "change", "the order of the translations, or the chains that hold them"
    for action, changed in zip(("add", "remove"), drift.routes, strict=True):
        texts = sorted(routes.describe(route, seen.network.tunnel) for route in changed)
        yield from (("routes", action, text) for text in texts)
    for key, allowed, _ in drift.peers.write:
        action = "change" if key in seen.peers else "add"
        yield "peers", action, f"{desired.peers[key].name}: {', '.join(sorted(map(str, allowed)))}"
    for key in drift.peers.remove:
        prefixes = ", ".join(sorted(map(str, seen.peers[key].allowed)))
        yield "peers", "remove", prefixes or "one with no prefix"
    yield from (("sysctls", "change", f"{sysctls.dotted(name)} = 1") for name in drift.forwarding)
    yield from (("other backends", "remove", f"our rules in {name}") for name in drift.leftovers)


def _document(seen: Inspection, nodes: list[NodeDiff], others: list[_Other]) -> dict[str, object]:
    desired = seen.desired
    captured = {"capturedConnections": list(map(documents.destination, seen.captured))}
    return {
        "backend": seen.backend,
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
        "refusedRoutes": desired.routing.refusals,
        "problems": [
            {"node": name, **documents.problem(problem)}
            for name, problems in sorted(desired.problems.items())
            for problem in problems
        ],
        **documents.remote_networks(desired, seen.config),
        **({"lanes": _lanes(seen)} if desired.gateways.known else {}),
        **(captured if seen.config.remote_networks else {}),
    }


def _lanes(seen: Inspection) -> list[dict[str, Any]]:
    gateways = seen.desired.gateways
    return [
        {
            "lane": lane,
            "networks": sorted(map(str, each.lanes[lane])),
            "gateway": each.name,
            "open": lane == gateways.choice.lane,
        }
        for lane in (Lane.ZERO, Lane.ONE)
        for each in gateways.known
        if each.key == gateways.choice.holders[lane]
    ]


def _lines(seen: Inspection, nodes: list[NodeDiff], others: list[_Other]) -> Iterator[Sequence[Cell]]:
    desired = seen.desired
    for diff in nodes:
        yield [(f"node {diff.node}" if diff.node else "nodes that are gone", "bold")]
        yield from ([(f"    {field}", "cyan")] for field in diff.fields)
        yield from columns(
            [[_marked(_action(entry), _arrow(entry)), (entry.field, "dim")] for entry in diff.entries], "  "
        )
    for heading in dict.fromkeys(kind for kind, _, _ in others):
        yield [(heading, "bold")]
        yield from (["  ", _marked(action, text)] for kind, action, text in others if kind == heading)
    if remote := seen.config.remote_networks:
        yield [("remote networks", "bold")]
        yield from ([f"    {network} by {transit}"] for network, transit in remote)
        yield from ([f"    kept local: {exemption}"] for exemption in desired.frame.exempt)
    if lanes := _lanes(seen):
        yield [("lanes", "bold")]
    for each in lanes:
        use = ", for new connections" if each["open"] else ""
        yield [f"    {each['lane']} to {each['gateway']}{use}: {', '.join(each['networks'])}"]
    remarks = [f"route refused: {conflict}" for conflict in desired.routing.refusals] + [
        f"{name}: {problem}" for name, problems in sorted(desired.problems.items()) for problem in problems
    ]
    remarks += [
        f"the open connection to {far} will be reset, and dialled again in the hosted cluster; "
        f"if it is the seed's, add --keep-local {far}"
        for far in seen.captured
    ]
    if remarks:
        yield [("problems", "bold")]
        yield from ([(f"  ! {remark}", "magenta")] for remark in remarks)
    actions = Counter(
        [*(_action(entry) for diff in nodes for entry in diff.entries), *(action for _, action, _ in others)]
    )
    summary = ", ".join(f"{actions[action]} to {action}" for action in _MARKS) if actions else "No changes"
    if actions or remarks or remote or lanes:
        yield []
    yield [(f"{summary}.", "bold"), f" {count(desired.rules, 'rule')} on {seen.backend}."]


def _marked(action: str, text: str) -> Cell:
    mark, colour = _MARKS[action]
    return f"{mark} {text}", colour


def _arrow(entry: TranslationDiff) -> str:
    before, after = (
        None if to is None else Destination(to, entry.destination.port) for to in (entry.before, entry.after)
    )
    return f"{entry.destination} -> {after or before}" + (f" (was {before})" if before and after else "")
