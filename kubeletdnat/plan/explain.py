"""Saying which node, and which of its fields, a change comes from."""

from collections import defaultdict
from typing import Any, NamedTuple

import msgspec

from chains.addresses import Address, Destination, parse_address
from chains.ruleset import Change, Changes, Translations, is_refusal
from kubeletdnat.cluster.node import Node
from kubeletdnat.config import Config
from kubeletdnat.plan.desired import Desired, NodePlan

PORT_FIELD = "status.daemonEndpoints.kubeletEndpoint.Port"
ADDRESSES_FIELD = "status.addresses"


class TranslationDiff(NamedTuple):
    """One translation that differs."""

    destination: Destination
    before: Address | None
    after: Address | None
    field: str  # where it comes from


class NodeDiff(NamedTuple):
    node: str | None  # None for translations that no node accounts for any more
    entries: list[TranslationDiff]
    fields: list[str]  # how the node differs from the one that the kernel's rules were made for


def field_changes(before: object, after: object) -> list[str]:
    """Each difference between two values, as `path: old -> new`."""
    from deepdiff import DeepDiff  # slow to import, and never needed on the hot path

    old, new = msgspec.to_builtins(before, enc_hook=str), msgspec.to_builtins(after, enc_hook=str)
    found = DeepDiff(old, new, view="tree", threshold_to_diff_deeper=0)
    lines = []
    for kind, levels in found.items():
        for level in levels:
            steps = level.path(output_format="list")
            path = "".join(f"[{at}]" if isinstance(at, int) else f".{at}" for at in steps).removeprefix(".")
            if kind.endswith("added"):
                lines.append(f"{path}: added {level.t2}")
            elif kind.endswith("removed"):
                lines.append(f"{path}: removed {level.t1}")
            else:
                lines.append(f"{path}: {level.t1} -> {level.t2}")
    return sorted(lines)


def by_node(changes: Changes, desired: Desired, config: Config) -> list[NodeDiff]:
    """The kernel keeps no names, so a translation that must go is traced by its addresses.

    A refusal counts as no translation.
    """
    plain = {key: Change(*(None if is_refusal(to) else to for to in pair)) for key, pair in changes.items()}
    changes = {key: change for key, change in plain.items() if change.before != change.after}
    names = sorted(desired.nodes, reverse=True) if changes else []
    plans = {name: desired.nodes[name] for name in names}
    owners: dict[Address | None, str] = {
        address: name for name, got in plans.items() for address in got.addressing.addresses + got.access
    }
    # What a node's other translations led to until now was that node's too.
    for key, (before, _) in changes.items():
        if before is not None and (holder := desired.holders.get(key)):
            owners.setdefault(before, holder)
    grouped: dict[str | None, Changes] = defaultdict(dict)
    for key in sorted(changes, key=Destination.sort_key):
        name = desired.holders.get(key) or owners.get(key.address) or owners.get(changes[key].before)
        grouped[name][key] = changes[key]
    diffs = [_diff(plans[name], grouped[name], config) for name in sorted(filter(None, grouped))]
    unowned = [TranslationDiff(key, *change, "") for key, change in grouped[None].items()]
    return [*diffs, NodeDiff(None, unowned, [])] if unowned else diffs


def _diff(planned: NodePlan, changes: Changes, config: Config) -> NodeDiff:
    """Rebuild from the kernel's rules what the node looked like, and compare."""
    then = {key: to for key, to in planned.translations.items() if key not in changes}
    then |= {key: before for key, (before, _) in changes.items() if before is not None}
    fields = []
    if then and planned.translations:
        fields = field_changes(_as_fields(then, config), _as_fields(planned.translations, config))
    # An address that is on both sides at different ports has changed only its port.
    ported = {key.address for key in then} & {key.address for key in planned.translations}
    entries = [
        TranslationDiff(key, *change, _source(planned, key, change, ported, config))
        for key, change in changes.items()
    ]
    return NodeDiff(planned.node.name, entries, fields)


def _source(planned: NodePlan, key: Destination, change: Change, ported: set[Address], config: Config) -> str:
    if change.after is None and planned.problems:
        return planned.problems[0].reason
    if key.address in ported and None in change:
        return "--extra-port" if key.port in config.extra_ports else PORT_FIELD
    kind = _type_of(planned.node, key.address if config.role.dials else change.after)
    return f"{ADDRESSES_FIELD}[{kind}]" if kind and change.after is not None else ADDRESSES_FIELD


def _type_of(node: Node, address: Address | None) -> str:
    return next((entry.type for entry in node.addresses if parse_address(entry.address) == address), "")


def _as_fields(translations: Translations, config: Config) -> dict[str, Any]:
    ports = {key.port for key in translations} - set(config.extra_ports)
    sides = [{key.address for key in translations}, set(translations.values())]
    addresses, access = sides if config.role.dials else reversed(sides)
    values: dict[str, Any] = {ADDRESSES_FIELD: addresses, PORT_FIELD: ports, "access address": access}
    return {name: ", ".join(sorted(map(str, items))) for name, items in values.items()}
