"""From Nodes to translations, at a cost that depends on the change and not on the fleet.

A node first gets an access address, and then claims the translations that lead to it. Each
translation goes to its best claim. Where its access address is contested, or withheld, a node goes by its
transit address, which depends on no other node. With neither, connections to it are refused.
"""

from collections.abc import Iterator, Mapping

from chains.addresses import Address, Destination
from chains.ruleset import REFUSED, Change, Changes, Remap, is_refusal, remap_address
from kubeletdnat.cluster.node import Node
from kubeletdnat.config import Config
from kubeletdnat.plan import mapping
from kubeletdnat.plan.claims import Claim, Claims, Rank, rank
from kubeletdnat.plan.disagreement import Disagreement
from kubeletdnat.plan.frozen_map import FrozenMap
from kubeletdnat.plan.mapping import NEEDED, STANDBY, UNUSED, Addressing
from kubeletdnat.plan.pool import AccessPool
from kubeletdnat.plan.problems import Problem, Reason

# One with no value keeps a gateway from translating an access address.
_Claim = Claim[Address | None]
# Who held each touched translation before a change.
_Winners = dict[Destination, _Claim | None]
# A node's access addresses that it must not use. Each has its problem, unless the mesh reports that.
Withheld = dict[Address, Problem | None]


class MappedNode:
    __slots__ = ("access", "addressing", "claims", "is_direct", "node", "problems", "rank", "via", "withheld")

    def __init__(self, node: Node, addressing: Addressing) -> None:
        self.node, self.addressing, self.rank = node, addressing, rank(node)
        self.access: tuple[Address, ...] = ()
        self.via: dict[Address, Address] = {}  # by target, the access or transit address that leads to it
        self.claims: tuple[tuple[Destination, _Claim], ...] = ()
        self.problems: tuple[Problem, ...] = ()
        self.withheld: Withheld = {}
        self.is_direct = False  # its access addresses lead to its own agent, and so keep to lane 0


class TranslationTable:
    def __init__(self, config: Config) -> None:
        self.translations: FrozenMap[Destination, Address] = FrozenMap()
        self.refused: FrozenMap[Destination, Address] = FrozenMap()  # among those
        self.holders: FrozenMap[Destination, str] = FrozenMap()  # the node that each is there for
        self._config = config
        self._disagreements: tuple[Disagreement, ...] = ()
        self._twins: tuple[Remap, ...] = ()  # of a replica, while lane 1 is open
        self._api: frozenset[Destination] | None = None
        self._protected: frozenset[Destination] = frozenset()
        self._barred: dict[str, set[Destination]] = {}  # the protected ones that each node would claim
        self.nodes: dict[str, MappedNode] = {}
        self._pools = {family: AccessPool(config, family) for family in config.access_by_family}
        self._claims: Claims[Destination, Address | None] = Claims()

    def apply(
        self, nodes: Mapping[str, Node | None], api: frozenset[Destination]
    ) -> tuple[Changes, set[str]]:
        """Take in the Nodes that changed, and where we reach the API server, which is never translated.

        Returns the changes, and the nodes that may be affected or are gone.
        """
        affected = set(nodes)
        if api is not self._api:
            self._api = api
            affected.update(self._protect(api | self._config.protected_endpoints))
        winners: _Winners = {}
        for name, node in nodes.items():
            if entry := self.nodes.pop(name, None):
                self._withdraw(entry, winners)
            if node:
                self.nodes[name] = MappedNode(node, mapping.addressing_of(node, self._config))
        for family, pool in self._pools.items():
            affected |= pool.apply({name: self._request(name, family) for name in nodes})
        return self._reclaim(affected, winners), affected

    def steer(
        self,
        nodes: Mapping[str, tuple[Withheld, bool]],
        disagreements: tuple[Disagreement, ...],
        twins: tuple[Remap, ...],
    ) -> tuple[Changes, set[str]]:
        """Give each node the access addresses that it must not use, and whether it is reached directly.

        No node uses a transit address that one of these gateways maps otherwise, and what goes by a gateway
        goes to these twins. When either changes, name all nodes.
        """
        are_new = (disagreements, twins) != (self._disagreements, self._twins)
        self._disagreements, self._twins, affected = disagreements, twins, set()
        for name, (withheld, is_direct) in nodes.items():
            entry = self.nodes[name]
            if are_new or entry.withheld != withheld or (twins and entry.is_direct != is_direct):
                affected.add(name)
            entry.withheld, entry.is_direct = withheld, is_direct
        return self._reclaim(affected, {}), affected

    def granted(self, name: str) -> dict[Destination, Address]:
        """The translations that lead to it."""
        return {
            key: claim.value
            for key, claim in self.nodes[name].claims
            if claim.value and claim.rank.tier != UNUSED and self.translations.get(key) == claim.value
            if claim.rank.tier == NEEDED or not is_refusal(claim.value)
        }

    def problems(self, name: str) -> tuple[Problem, ...]:
        if not (entry := self.nodes.get(name)):
            return ()
        problems = entry.addressing.problems + entry.problems
        for key, claim in entry.claims:
            winner = self._claims.queue(key)[0]
            # Identical translations are one translation, not a conflict.
            if winner is not claim and winner.value != claim.value and claim.rank.tier == NEEDED:
                holder = winner.rank.name
                problems += (Problem(Reason.ADDRESS_TAKEN, f"{key} is held by {holder}", holder),)
        return problems

    def handovers(self) -> list[tuple[Address, Change]]:
        """The access addresses whose target the last `apply` changed."""
        return [each for pool in self._pools.values() for each in pool.handovers()]

    def target_at(self, access: Address) -> Address | None:
        return pool.target_at(int(access)) if (pool := self._pools.get(access.version)) else None

    def claimants(self, access: Address) -> list[str]:
        return pool.claimants(int(access)) if (pool := self._pools.get(access.version)) else []

    def _protect(self, destinations: frozenset[Destination]) -> list[str]:
        """Returns the nodes that this concerns."""
        if not (changed := destinations ^ self._protected):
            return []
        self._protected = destinations
        claimants = [claim.rank.name for key in changed for claim in self._claims.queue(key)]
        return claimants + [name for name, keys in self._barred.items() if keys & changed]

    def _request(self, name: str, family: int) -> tuple[Rank, Address] | None:
        if entry := self.nodes.get(name):
            for target in entry.addressing.targets:
                if target.version == family:
                    return entry.rank, target
        return None

    def _reclaim(self, affected: set[str], winners: _Winners) -> Changes:
        """Redo these nodes' claims. Adds to `affected` those who wait for what changed hands."""
        for name in affected:
            if entry := self.nodes.get(name):
                self._withdraw(entry, winners)
                self._claim(entry, winners)
        changes: Changes = {}
        holders: dict[Destination, str | None] = {}
        for key, before in winners.items():
            queue = self._claims.queue(key)
            after = queue[0] if queue else None
            holders[key] = after.rank.name if after and after.value else None
            if before is not None and before != after:
                affected.update(claim.rank.name for claim in queue)
            change = Change(None if before is None else before.value, None if after is None else after.value)
            if change.before != change.after:
                changes[key] = change
        self.translations = self.translations.updated({key: to for key, (_, to) in changes.items()})
        self.refused = self.refused.updated(
            {
                key: to if is_refusal(to) else None
                for key, (old, to) in changes.items()
                if is_refusal(old) or is_refusal(to)
            }
        )
        self.holders = self.holders.updated(holders)
        return changes

    def _withdraw(self, entry: MappedNode, winners: _Winners) -> None:
        for key, claim in entry.claims:
            winners.setdefault(key, self._claims.drop(key, claim))
        entry.claims = ()
        self._barred.pop(entry.node.name, None)

    def _claim(self, entry: MappedNode, winners: _Winners) -> None:
        name, kept_local = entry.node.name, self._config.kept_local
        problems = self._find_ways(entry)
        claims: dict[Destination, _Claim] = {}
        for key, to, tier in self._on_lanes(entry):
            why_not = ""
            if key in self._protected:
                self._barred.setdefault(name, set()).add(key)
                why_not = "how we reach the API server or the VPN"
            elif kept_local and any(exemption.covers(key) for exemption in kept_local):
                why_not = "kept local"
            if not why_not:
                claims.setdefault(key, Claim(entry.rank._replace(tier=tier) if tier else entry.rank, to))
            elif tier != UNUSED:
                problems.append(Problem(Reason.PROTECTED, f"{key} is {why_not}"))
        for key, claim in claims.items():
            winners.setdefault(key, self._claims.add(key, claim))
        entry.claims, entry.problems = tuple(claims.items()), tuple(problems)

    def _find_ways(self, entry: MappedNode) -> list[Problem]:
        """Sets its `access` and its `via`. Returns why a target has no way."""
        config, name = self._config, entry.node.name
        # WireGuard leads an agent's address to that agent, whoever else wants it.
        shuns_contests = config.role.dials and not (config.wireguard and entry.node.announcement.key)
        held, via, problems = [], {}, []
        for target in entry.addressing.targets:
            pool = self._pools[target.version]
            way = pool.result(name)
            if not isinstance(way, Problem):
                held.append(way)
                if entry.withheld and way in entry.withheld:
                    if not (objection := entry.withheld[way]):
                        continue
                    way = objection
            if isinstance(way, Problem) or (shuns_contests and pool.is_contested(name)):
                way = self._transit(target) or way
            if isinstance(way, Problem):
                problems.append(way)
            else:
                via[target] = way
        entry.access, entry.via = tuple(held), via
        return problems

    def _on_lanes(self, entry: MappedNode) -> Iterator[tuple[Destination, Address | None, int]]:
        """A gateway maps both, and a replica sends to the open one."""
        mapped = self._config.twins if self._config.role.relays else ()
        for key, to, tier in self._wanted(entry):
            if self._twins and to and not (entry.is_direct and to in entry.access):
                yield key, remap_address(to, self._twins) or to, tier
            else:
                yield key, to, tier
            if mapped and (twin := remap_address(key.address, mapped)):
                yield Destination(twin), to, tier

    def _wanted(self, entry: MappedNode) -> Iterator[tuple[Destination, Address | None, int]]:
        config, addressing = self._config, entry.addressing
        own = entry.via.values() if config.role.dials else entry.access
        ways: dict[int, Address] = {each.version: each for each in own}
        if config.role.relays and config.on_clash == "report":
            # No standby may take an address that nobody is to use.
            for target in (each for each in addressing.targets if each.version not in ways):
                yield Destination(mapping.natural_access_address(target, config)), None, UNUSED
        yield from mapping.translations_for(entry.node.name, addressing, ways, config)
        for address in addressing.addresses if config.has_socket else ():
            # At any port. The socket dials afresh, so it can cross to the other family.
            way = ways.get(address.version) or next(iter(ways.values()), REFUSED[address.version])
            yield Destination(address), way, STANDBY
        if config.refuses and addressing.port is not None and len(ways) < len(config.families):
            for family in (each for each in config.families if each not in ways):
                # Only there are the extra ports bounded.
                has_target = any(target.version == family for target in addressing.targets)
                for key in mapping.dialled(addressing, family, config):
                    if (has_target or key.port == addressing.port) and not self._is_carried(key.address):
                        yield key, REFUSED[family], UNUSED

    def _transit(self, address: Address) -> Address | None:
        transit = remap_address(address, self._config.remote_networks)
        is_safe = transit and all(each.maps_back(transit, address) for each in self._disagreements)
        return transit if is_safe else None

    def _is_carried(self, address: Address) -> bool:
        """Whether it crosses the tunnel with no translation of its own."""
        return any(address in each for each in self._config.routed_networks) or bool(self._transit(address))
