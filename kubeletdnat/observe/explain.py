"""Saying which node, and which of its fields, a change comes from."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

import msgspec

from chains.addresses import Address, Destination, parse_address
from chains.ruleset import Changes
from kubeletdnat.cluster.node import Node
from kubeletdnat.config import CONTROL_PLANE
from kubeletdnat.plan.planner import Outcome
from kubeletdnat.plan.whole import Plan

PORT_FIELD = "status.daemonEndpoints.kubeletEndpoint.Port"
ADDRESSES_FIELD = "status.addresses"


class Entry(NamedTuple):
    """One translation that differs."""

    destination: Destination
    before: Address | None
    after: Address | None
    field: str  # where it comes from


class NodeDiff(NamedTuple):
    node: str | None  # None for translations that no node accounts for any more
    entries: list[Entry]
    fields: list[str]  # how the node differs from the one that the kernel's rules were made for


def field_changes(before: object, after: object) -> list[str]:
    """Each difference between two values, as `path: old -> new`."""
    from deepdiff import DeepDiff  # slow to import, and never needed on the hot path

    old, new = msgspec.to_builtins(before, enc_hook=str), msgspec.to_builtins(after, enc_hook=str)
    found = DeepDiff(old, new, view="tree", threshold_to_diff_deeper=0)
    lines = []
    for kind, levels in found.items():
        for level in levels:
            path = re.sub(
                r"\.([0-9]+)(?=\.|$)", r"[\1]", ".".join(map(str, level.path(output_format="list")))
            )
            if kind.endswith("added"):
                lines.append(f"{path}: added {level.t2}")
            elif kind.endswith("removed"):
                lines.append(f"{path}: removed {level.t1}")
            else:
                lines.append(f"{path}: {level.t1} -> {level.t2}")
    return sorted(lines)


def by_node(changes: Changes, plan: Plan) -> list[NodeDiff]:
    """The kernel keeps no names, so a translation that must go is traced by its addresses."""
    outcomes = (
        {name: plan.outcome(name) for name in sorted(plan.nodes.names(), reverse=True)} if changes else {}
    )
    owners = {address: name for name, got in outcomes.items() for address in got.wish.addresses + got.access}
    grouped: dict[str | None, list[Entry]] = defaultdict(list)
    for key in sorted(changes, key=Destination.sort_key):
        before, after = changes[key]
        name = plan.nodes.holder(key) or owners.get(key.address) or (owners.get(before) if before else None)
        field = _source(outcomes[name], key, after, plan) if name else ""
        grouped[name].append(Entry(key, before, after, field))
    return [
        NodeDiff(name, entries, _fields(outcomes[name], entries, plan) if name else [])
        for name, entries in sorted(grouped.items(), key=lambda item: (item[0] is None, item[0]))
    ]


def _source(outcome: Outcome, key: Destination, after: Address | None, plan: Plan) -> str:
    is_outbound = plan.config.role == CONTROL_PLANE
    kind = _type_of(outcome.node, key.address if is_outbound else after)
    if after is not None:
        return f"{ADDRESSES_FIELD}[{kind}]" + (
            ", --extra-port" if is_outbound and key.port != outcome.wish.port else ""
        )
    if (
        is_outbound
        and kind
        and outcome.access
        and key.port not in (outcome.wish.port, *plan.config.extra_ports)
    ):
        return PORT_FIELD
    return outcome.problems[0].reason if outcome.problems else ADDRESSES_FIELD


def _type_of(node: Node, address: Address | None) -> str:
    return next((entry.type for entry in node.addresses if parse_address(entry.address) == address), "")


def _fields(outcome: Outcome, entries: list[Entry], plan: Plan) -> list[str]:
    """Rebuild from the kernel's rules what the node looked like, and compare."""
    before = dict(outcome.translations)
    for entry in entries:
        before.pop(entry.destination, None)
        if entry.before is not None:
            before[entry.destination] = entry.before
    if not (before and outcome.translations):
        return []
    return field_changes(_as_fields(before, plan), _as_fields(outcome.translations, plan))


def _as_fields(translations: dict[Destination, Address], plan: Plan) -> dict[str, Any]:
    ports = {key.port for key in translations} - set(plan.config.extra_ports)
    sides = [{key.address for key in translations}, set(translations.values())]
    addresses, access = sides if plan.config.role == CONTROL_PLANE else reversed(sides)
    values: dict[str, Any] = {ADDRESSES_FIELD: addresses, PORT_FIELD: ports, "access address": access}
    return {name: ", ".join(sorted(map(str, items))) for name, items in values.items()}
