"""Handing out access addresses.

In order of rank, each node takes the first address of its sequence that no other target holds. To
redo only what a change affects, a node keeps a claim on every address that it had to pass over.
A node that finds the whole network held claims nothing, and waits in a queue.

Readiness is no part of the rank, since the two ends hear of it at different times. Version 0.1 puts
Ready nodes first, though. Where it would give an address to another target than we do, nobody gets it.
"""

import hashlib
import heapq
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator, Mapping

from chains.addresses import Address
from chains.ruleset import Change
from kubeletdnat.config import Config
from kubeletdnat.plan.claims import Claim, Claims, Rank
from kubeletdnat.plan.mapping import natural_access_address
from kubeletdnat.plan.problems import Problem, Reason

MOST_PROBES = 1024


def sequence(target: Address, config: Config) -> Iterator[int]:
    """The access addresses that a target tries, as numbers.

    This is a format: the two ends of a tunnel may run different versions. See README.md.
    """
    natural = int(natural_access_address(target, config))
    yield natural
    if config.on_clash == "reassign":
        network = config.access_by_family[target.version]
        base, size = int(network.network_address), network.num_addresses
        digest = hashlib.sha256(target.packed).digest()
        # The size is a power of two, so an odd step visits every address.
        start, step = int.from_bytes(digest[:16]), int.from_bytes(digest[16:]) | 1
        probes = (base + (start + attempt * step) % size for attempt in range(min(size, MOST_PROBES)))
        yield from (probe for probe in probes if probe != natural)


class _Occupancy:
    """Who holds a network's addresses, and who waits for one."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._holders: list[Rank] = []  # best first, once for each address
        self._targets: Counter[Address] = Counter()  # of the holders
        self._waiting: list[Claim[Address]] = []  # best first
        self._waiting_by_target: Claims[Address, Address] = Claims()

    def is_full_for(self, claim: Claim[Address]) -> bool:
        """Whether better nodes hold every address, and all for other targets."""
        is_full = len(self._holders) == self._size and self._holders[-1] < claim.rank
        return is_full and claim.value not in self._targets

    def hand_over(self, before: Claim[Address] | None, after: Claim[Address] | None) -> list[Rank]:
        """Returns those waiting who may share the address with its new holder."""
        if before:
            del self._holders[bisect_left(self._holders, before.rank)]
            self._targets[before.value] -= 1
            if not self._targets[before.value]:
                del self._targets[before.value]
        if not after:
            return []
        insort(self._holders, after.rank)
        self._targets[after.value] += 1
        return [claim.rank for claim in self._waiting_by_target.queue(after.value)]

    def enqueue(self, claim: Claim[Address]) -> None:
        insort(self._waiting, claim)
        self._waiting_by_target.add(claim.value, claim)

    def dequeue(self, claim: Claim[Address]) -> None:
        if self._waiting[(place := bisect_left(self._waiting, claim)) : place + 1] == [claim]:
            del self._waiting[place]
            self._waiting_by_target.drop(claim.value, claim)

    def first_waiting(self) -> Rank | None:
        """The first, if there may be room for it. If there is none, there is none for the rest."""
        return self._waiting[0].rank if self._waiting and not self.is_full_for(self._waiting[0]) else None


class AccessPool:
    """The access addresses of one family."""

    def __init__(self, config: Config, family: int) -> None:
        self._config = config
        self._reassigns = config.on_clash == "reassign"
        self._claims: Claims[int, Address] = Claims()
        self._network = config.access_by_family[family]
        self._occupancy = _Occupancy(self._network.num_addresses)  # stays empty unless we reassign
        # Each node's claim, and the addresses on which it stands: the last is its own, if it has one.
        self._paths: dict[str, tuple[Claim[Address], tuple[int, ...]]] = {}
        self._unready: set[str] = set()
        # Unless we reassign: the addresses that several targets want, each with any rival that 0.1 prefers.
        self._contests: dict[int, Claim[Address] | None] = {}
        self._touched: dict[int, Address | None] = {}  # by the last `apply`, with the targets before it

    def apply(self, requests: Mapping[str, tuple[Rank, Address] | None]) -> set[str]:
        """Take in nodes' ranks and targets. Returns the nodes whose result may have changed."""
        unsettled: list[Rank] = []
        self._touched = {}
        for name, request in requests.items():
            self._unready.discard(name)
            if name in self._paths:
                self._move(name, (), unsettled)
                self._occupancy.dequeue(self._paths.pop(name)[0])
            if request:
                rank, target = request
                if rank.unready:
                    self._unready.add(name)
                claim = Claim(rank._replace(unready=False) if rank.unready else rank, target)
                self._paths[name] = claim, ()
                heapq.heappush(unsettled, claim.rank)
        # Best first: a node's place depends only on those that outrank it.
        affected = set()
        previous = None
        while (waiting := self._occupancy.first_waiting()) or unsettled:
            rank = heapq.heappushpop(unsettled, waiting) if waiting else heapq.heappop(unsettled)
            if rank != previous and rank.name in self._paths:
                self._settle(rank.name, unsettled)
                affected.add(rank.name)
            previous = rank
        for address in () if self._reassigns else self._touched:
            affected.update(self._review_contest(address))
        return affected

    def handovers(self) -> list[tuple[Address, Change]]:
        """The addresses whose target the last `apply` changed."""
        changes = ((at, Change(before, self.target_at(at))) for at, before in self._touched.items())
        kind = type(self._network.network_address)
        return [(kind(at), change) for at, change in changes if change.before != change.after]

    def target_at(self, address: int) -> Address | None:
        holder = self._claims.winner(address)
        return holder.value if holder and not self._contests.get(address) else None

    def claimants(self, address: int) -> list[str]:
        return [claim.rank.name for claim in self._claims.queue(address)]

    def is_contested(self, name: str) -> bool:
        return bool(self._contests) and self._paths[name][1][0] in self._contests

    def result(self, name: str) -> Address | Problem:
        claim, path = self._paths[name]
        if path:
            holder = self._claims.queue(path[-1])[0]
            address = type(claim.value)(path[-1])
            is_ours = holder is claim or holder.value == claim.value
            if rival := self._contests.get(path[-1]):
                detail = (
                    f"access address {address} is unused while {holder.rank.name}, which has it for "
                    f"{holder.value}, is not Ready, and {rival.rank.name} wants it for {rival.value}"
                )
                return Problem(Reason.CLASH, detail, (rival if is_ours else holder).rank.name)
            if is_ours:
                return address
            if not self._reassigns:
                detail = f"access address {address} is held by {holder.rank.name} for {holder.value}"
                return Problem(Reason.CLASH, detail, holder.rank.name)
        return Problem(Reason.NETWORK_FULL, f"no access address is free in {self._network}")

    def _review_contest(self, address: int) -> list[str]:
        """Returns the claimants, if anything changes for them."""
        queue = self._claims.queue(address)
        if len(queue) < 2 and address not in self._contests:
            return []
        before = address in self._contests, self._contests.pop(address, None)
        if any(claim.value != queue[0].value for claim in queue):
            preferred = next((claim for claim in queue if claim.rank.name not in self._unready), queue[0])
            self._contests[address] = None if preferred.value == queue[0].value else preferred
        after = address in self._contests, self._contests.get(address)
        return [] if after == before else self.claimants(address)

    def _settle(self, name: str, unsettled: list[Rank]) -> None:
        claim = self._paths[name][0]
        self._occupancy.dequeue(claim)
        if self._occupancy.is_full_for(claim):
            self._move(name, (), unsettled)
            self._occupancy.enqueue(claim)
        else:
            self._move(name, self._walk(claim), unsettled)

    def _walk(self, claim: Claim[Address]) -> tuple[int, ...]:
        path = []
        for address in sequence(claim.value, self._config):
            path.append(address)
            holder = self._claims.winner(address)
            if holder is None or holder.rank >= claim.rank or holder.value == claim.value:
                break
        return tuple(path)

    def _move(self, name: str, path: tuple[int, ...], unsettled: list[Rank]) -> None:
        """One path is always a beginning of the other, so only their tails differ."""
        claim, old_path = self._paths[name]
        self._paths[name] = claim, path
        for change, addresses in (
            (self._claims.drop, old_path[len(path) :]),
            (self._claims.add, path[len(old_path) :]),
        ):
            for address in addresses:
                self._touched.setdefault(address, self.target_at(address))
                before = change(address, claim)
                if before is (after := self._claims.winner(address)):
                    continue
                for rank in self._occupancy.hand_over(before, after) if self._reassigns else ():
                    heapq.heappush(unsettled, rank)
                if before is None:
                    continue
                # In a crowded network many pass over each address, and few care who holds it.
                targets = (before.value, after.value) if after and self._reassigns else None
                for other in self._claims.queue(address):
                    if other is not claim and (targets is None or other.value in targets):
                        heapq.heappush(unsettled, other.rank)
