"""The router's plan: which pod gets the handshakes for each key, and which flows may stay."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import NamedTuple

from chains.flows import Entry
from chains.ruleset import Admission
from kubeletdnat.cluster.pods import Pod

# The first message of a WireGuard handshake.
INITIATION = Admission(opening=b"\1\0\0\0", size=148, per_source=1000, in_all=4000)
# Of all replicas together. Beyond that, those with the most give way.
MOST_FLOWS = 20_000


class State(StrEnum):
    ROUTED = "routed"
    NO_ANSWER = "no-answer"
    NO_KEY = "no-key"  # it has no WireGuard, or is too old to say
    KEY_TAKEN = "key-taken"


class Sidecar(NamedTuple):
    """A control plane's pod, and what it has told us."""

    pod: Pod
    key: str = ""
    port: int = 0
    is_unreached: bool = False  # by any gateway
    silence: str = ""  # why the last question had no answer

    @property
    def tag(self) -> int:
        """Its flows carry this, so that they end with it even if another pod takes its address."""
        return zlib.crc32(self.pod.uid.encode()) & 0xFFFF


class CalledInIPv6:
    """Only from then on do we forward IPv6, which needs a privilege."""


class Seed(NamedTuple):
    sidecars: Mapping[str, Sidecar] = {}  # by pod, in the order in which we learned their keys
    holders: Mapping[str, Sidecar] = {}  # by key, in the same order

    def updated(self, changes: Mapping[str, Sidecar | None]) -> "Seed":
        if not changes:
            return self
        sidecars, holders = dict(self.sidecars), dict[str, Sidecar]()
        for name, sidecar in changes.items():
            if name in sidecars and not (sidecar and sidecar.key == sidecars[name].key):
                del sidecars[name]
            if sidecar:
                sidecars[name] = sidecar
        for each in sidecars.values():
            if each.key:
                holders[each.key] = min(each, holders.get(each.key, each), key=_rank)
        return Seed(sidecars, holders)

    def state(self, sidecar: Sidecar) -> State:
        if not sidecar.key:
            return State.NO_ANSWER if sidecar.silence else State.NO_KEY
        return State.ROUTED if self.holders[sidecar.key] is sidecar else State.KEY_TAKEN

    def sort_flows(self, entries: Iterable[Entry]) -> tuple[dict[str, list[Entry]], list[Entry]]:
        """Those that stay, by pod, and those that must go. A pod need not answer us to keep its flows.

        Of a pod with too many, the answered ones stay, and otherwise the first.
        """
        owners = {
            (address.packed, each.tag): name
            for name, each in self.sidecars.items()
            for address in each.pod.addresses
        }
        by_pod: dict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            by_pod[owners.get((entry.to, entry.tag), "")].append(entry)
        surplus, room = by_pod.pop("", []), MOST_FLOWS
        for served, flows in enumerate(sorted(by_pod.values(), key=len)):
            share = room // (len(by_pod) - served)
            flows.sort(key=lambda entry: not entry.is_answered)
            surplus += flows[share:]
            del flows[share:]
            room -= len(flows)
        return dict(by_pod), surplus


def _rank(sidecar: Sidecar) -> tuple[bool, str, str]:
    """The older first. But a pod on a dead node stays for long, and its heir may have its key file."""
    pod = sidecar.pod
    return bool(sidecar.silence) and (pod.is_leaving or pod.is_unready), pod.created, pod.name
