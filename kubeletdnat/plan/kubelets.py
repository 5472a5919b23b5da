"""The kubelets by which a replica tries its gateways, in turn."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from chains.addresses import Destination
from kubeletdnat.plan.desired import Desired

# A gateway that has stopped following the cluster lacks only the nodes that have changed, so those go first.
_MOST_CHANGED = 4
# In a mesh, most nodes may go by no gateway.
_MOST_PASSED_OVER = 64


class Kubelet(NamedTuple):
    node: str
    destination: Destination  # on lane 0

    def __str__(self) -> str:
        return f"the kubelet of {self.node}"


class Kubelets:
    """One thread may `follow` while another takes the `next`."""

    def __init__(self) -> None:
        self._desired: Desired | None = None
        self._changed: deque[str] = deque(maxlen=_MOST_CHANGED)
        self._names: Iterator[str] = iter(())
        self._waiting: list[Kubelet] = []  # of one node

    def follow(self, desired: Desired) -> None:
        self._desired = desired
        self._changed.extend(islice(desired.delta.nodes, _MOST_CHANGED))

    def next(self) -> Kubelet | None:
        nodes = self._desired.nodes if self._desired else {}
        for _ in range(min(_MOST_PASSED_OVER, len(nodes) + len(self._changed))):
            if not self._waiting:
                name = self._changed.pop() if self._changed else next(self._names, None)
                if name is None:
                    self._names = iter(nodes)
                self._waiting = self._of(name or next(self._names, ""))
        return self._waiting.pop(0) if self._waiting else None

    def __contains__(self, kubelet: Kubelet) -> bool:
        return kubelet in self._of(kubelet.node)

    def _of(self, name: str) -> list[Kubelet]:
        planned = self._desired.nodes.get(name) if self._desired else None
        if not (planned and planned.node.ready and (port := planned.addressing.port)):
            return []
        ways = planned.transit if planned.peer else planned.via.values()
        return [Kubelet(name, Destination(way, port)) for way in ways]
