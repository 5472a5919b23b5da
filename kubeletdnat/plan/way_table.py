"""The translations as the egress socket takes them, with the Nodes' names."""

from collections.abc import Iterable, Mapping, Sequence

from chains.addresses import Destination
from chains.ruleset import Changes, Remap
from kubeletdnat.config import Config
from kubeletdnat.plan import fixed
from kubeletdnat.plan.claims import Claim, Claims
from kubeletdnat.plan.frozen_map import FrozenMap
from kubeletdnat.plan.gateways import Lane
from kubeletdnat.plan.mesh import Mesh
from kubeletdnat.plan.network import LocalNetwork
from kubeletdnat.plan.problems import Problem
from kubeletdnat.plan.translations import TranslationTable
from kubeletdnat.plan.ways import UNLISTED, Entry, Key, Outlook


class WayTable:
    def __init__(self, config: Config, table: TranslationTable) -> None:
        self.entries: FrozenMap[Key, Entry] = FrozenMap()
        self._config, self._table = config, table
        self._names: Claims[str, Entry] = Claims()
        self._claimed: dict[str, dict[str, Claim[Entry]]] = {}  # by node
        self._routed = tuple(Remap(each, each) for each in config.routed_networks)
        self._remote = {lane: fixed.remaps(config, lane) for lane in (Lane.ZERO, Lane.ONE)}

    def apply(
        self, changes: Changes, affected: Iterable[str], problems: Mapping[str, Sequence[Problem]]
    ) -> dict[Key, Entry | None]:
        """After the table has changed. Returns the entries that have."""
        table, names = self._table, set[str]()
        entries: dict[Key, Entry | None] = {key: after for key, (_, after) in changes.items()}
        keys = list(changes) if table.refused else []
        for node in affected:
            names |= self._claim_names(node)
            if table.refused and (mapped := table.nodes.get(node)):
                keys += map(Destination, mapped.addressing.addresses)
        for key in (each for each in keys if each in table.refused):
            why = "; ".join(map(str, problems.get(holder := table.holders[key], ())))
            entries[key] = f"nothing leads to the Node {holder}: {why}"
        for name in names:
            entries[name] = winner.value if (winner := self._names.winner(name)) else None
        changed = {key: entry for key, entry in entries.items() if entry != self.entries.get(key)}
        self.entries = self.entries.updated(changed)
        return changed

    def outlook(self, mesh: Mesh | None, network: LocalNetwork | None, *, is_listed: bool) -> Outlook:
        state = (network or LocalNetwork()).tunnel_state
        trouble = "" if state == "up" else f"the interface {self._config.interface} is {state}"
        if not mesh:
            return Outlook(self._routed + self._remote[Lane.ZERO], (), is_listed, None, trouble)
        known, choice = mesh.gateways.known, mesh.gateways.choice
        in_use = next((each for each in known if each.key == choice.in_use and choice.has_answered), None)
        remote = self._remote[choice.lane]
        served, unserved = (remote, ()) if known else ((), remote)
        trouble = trouble or str(mesh.why_unreached or "")
        gateway = in_use and in_use.address
        return Outlook(self._routed + served, unserved, is_listed, gateway, trouble, not mesh.needs_agents)

    def _claim_names(self, node: str) -> set[str]:
        """Returns those that it had and has. Its own name is always its own."""
        before = self._claimed.pop(node, {})
        for name, claim in before.items():
            self._names.drop(name, claim)
        if not (mapped := self._table.nodes.get(node)):
            return {*before}
        address: Entry = next(iter(mapped.addressing.targets + mapped.addressing.addresses), UNLISTED)
        claims = {name.lower(): Claim(mapped.rank._replace(tier=1), address) for name in mapped.node.names}
        self._claimed[node] = claims = claims | {node: Claim(mapped.rank, address)}
        for name, claim in claims.items():
            self._names.add(name, claim)
        return {*before, *claims}
