"""The Nodes: a few stable ones that the client dials, and others that churn around them."""

import itertools
from random import Random
from typing import NamedTuple

from tests.lab import KUBELET_PORT, ApiServer, Topology


class Stable(NamedTuple):
    name: str
    internal4: str
    internal6: str
    external: str


# They are the oldest, the first by name and always Ready, so they win every conflict.
STABLE = [
    Stable(f"anchor-{n}", f"10.1.{n}.{n * 9}", f"fd00:10::{n}:{n * 9:x}", f"192.0.2.{n * 9}")
    for n in (1, 2, 3)
]
_PORTS = (KUBELET_PORT, KUBELET_PORT, 10351, 0, 5432)  # the last is not allowed
_VISITORS = 8


class Fleet:
    """It grows and shrinks to nothing by turns, so that the iptables tree splits and folds."""

    def __init__(self, topology: Topology, api: ApiServer, random: Random) -> None:
        self.changes = 0
        self._api, self._random = api, random
        self._names: list[str] = []
        self._serials = itertools.count()
        self._goal = 0
        self._visitors: set[str] = set()
        self._visits = 0
        for name, internal4, internal6, external in STABLE:
            topology.add_node(name, [internal4, internal6], external)

    def turn(self) -> None:
        """Call between faults, so that the smallest and the largest fleet are both compared."""
        while self._visitors:
            self._api.delete_node(self._visitors.pop())
        if not self._names:
            self._goal = self._random.randint(15, 40)
        elif len(self._names) >= self._goal:
            self._goal = 0

    def churn(self, changes: int) -> None:
        random = self._random
        for _ in range(changes):
            if self._names and random.random() < 0.5:
                self._alter(random.choice(self._names))
            elif len(self._names) < self._goal:
                self._add()
            elif self._names:
                self._api.delete_node(self._names.pop(random.randrange(len(self._names))))
            else:
                continue
            self.changes += 1

    def visit(self) -> None:
        """A change that both ends must write. It draws nothing, so its timing cannot upset the seed."""
        number = self._visits % _VISITORS
        name = f"visitor-{number}"
        if name in self._visitors:
            self._api.delete_node(name)
        else:
            self._api.add_node(name, f"10.1.{number % 4}.{100 + number * 16}")
        self._visitors ^= {name}
        self._visits += 1
        self.changes += 1

    def _add(self) -> None:
        random = self._random
        name = f"node-{next(self._serials)}"
        self._api.add_node(name, *self._addresses(), port=random.choice(_PORTS), ready=random.random() < 0.8)
        self._names.append(name)

    def _alter(self, name: str) -> None:
        random = self._random
        match random.randrange(6):
            case 0 | 1:
                self._api.set_addresses(name, *self._addresses())
            case 2:
                self._api.set_port(name, random.choice(_PORTS))
            case 3 | 4:
                self._api.set_ready(name, random.random() < 0.5)
            case _:
                self._api.heartbeat(name)

    def _addresses(self) -> tuple[list[str], list[str]]:
        """From small ranges around the stable nodes, so that conflicts are common and chains are shared."""
        random = self._random
        internal = [self._internal(4) for _ in range(random.choice((0, 1, 1, 1, 1, 1, 2)))]
        internal += [self._internal(6) for _ in range(random.choice((0, 1, 1)))]
        external = [f"192.0.2.{random.randint(1, 30)}" for _ in range(random.randrange(2))]
        if random.random() < 0.1:
            external = [random.choice(random.choice(STABLE)[1:])]
        random.shuffle(internal)
        return list(dict.fromkeys(internal)), [address for address in external if address not in internal]

    def _internal(self, family: int) -> str:
        random = self._random
        # The two sites differ only in bits that an access address drops.
        site, rack, slot = random.choice((0, 0, 1)), random.randint(1, 3), 3 * random.randint(1, 12)
        return f"10.{site + 1}.{rack}.{slot}" if family == 4 else f"fd00:1{site}::{rack}:{slot:x}"
