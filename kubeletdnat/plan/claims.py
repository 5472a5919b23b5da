"""Who gets a thing that several want."""

from bisect import bisect_left, insort
from collections.abc import Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

from kubeletdnat.cluster.node import Node

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Rank(NamedTuple):
    """The lowest wins, so a newcomer never takes anything from a working node."""

    tier: int  # what a node needs beats what another would merely like
    unready: bool
    created: str
    name: str


def rank(node: Node) -> Rank:
    # A node of unknown age counts as the newest.
    return Rank(0, not node.ready, node.created or "~", node.name)


class Claim(NamedTuple, Generic[V]):
    rank: Rank
    value: V


class Claims(Generic[K, V]):
    """An index from each thing to those who want it, best first. A claimant claims a thing at most once."""

    def __init__(self) -> None:
        self._queues: dict[K, list[Claim[V]]] = {}

    def add(self, key: K, claim: Claim[V]) -> None:
        if queue := self._queues.get(key):
            insort(queue, claim)
        else:
            self._queues[key] = [claim]

    def drop(self, key: K, claim: Claim[V]) -> None:
        queue = self._queues[key]
        del queue[bisect_left(queue, claim)]
        if not queue:
            del self._queues[key]

    def queue(self, key: K) -> Sequence[Claim[V]]:
        return self._queues.get(key, ())

    def winner(self, key: K) -> Claim[V] | None:
        queue = self._queues.get(key)
        return queue[0] if queue else None
