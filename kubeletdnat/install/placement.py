"""Two things that the scheduler will not do for the gateways' pods.

It never moves a pod, so gateways that started on the first node stay together there. And no toleration
means "every taint but those of a node that is leaving": one for all would put a gateway back on the node
that is being drained.
"""

from __future__ import annotations

import logging
from collections.abc import Container
from typing import TYPE_CHECKING

import msgspec

from kubeletdnat.cluster.api.failures import decode_answer
from kubeletdnat.cluster.api.objects import Metadata, Page

if TYPE_CHECKING:
    from kubeletdnat.cluster.api.client import Client

_PODS = "app.kubernetes.io/name=kubeletdnat-wireguard-gateway"
_MOST_PODS, _MOST_NODES = 64, 50
# Of a node that is leaving, broken or full.
_NEVER_TOLERATED = ("node.kubernetes.io/", "ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupt")

log = logging.getLogger(__name__)


class Taint(msgspec.Struct, frozen=True):
    key: str = ""
    value: str = ""
    effect: str = ""


class Toleration(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    key: str = ""
    operator: str = ""
    value: str = ""
    effect: str = ""
    toleration_seconds: int | None = None

    def covers(self, taint: Taint) -> bool:
        has_its_value = self.operator == "Exists" or self.value == taint.value
        return has_its_value and self.key in ("", taint.key) and self.effect in ("", taint.effect)


class _Metadata(Metadata, frozen=True):
    deletion_timestamp: str | None = None


class _Condition(msgspec.Struct, frozen=True):
    type: str = ""
    status: str = ""


class _Status(msgspec.Struct, frozen=True):
    conditions: tuple[_Condition, ...] = ()


class _Spec(msgspec.Struct, frozen=True, rename="camel"):
    taints: tuple[Taint, ...] = ()
    node_name: str = ""
    node_selector: dict[str, str] = {}
    tolerations: tuple[Toleration, ...] = ()


class Placed(msgspec.Struct, frozen=True):
    """A pod or a node."""

    metadata: _Metadata
    spec: _Spec = _Spec()
    status: _Status = _Status()

    def has(self, condition: str, status: str = "True") -> bool:
        return _Condition(condition, status) in self.status.conditions


def obstacles(pod: Placed, node: Placed) -> set[Taint] | None:
    """The taints that keep it off that node, or None if no toleration of ours would help."""
    taints = {
        taint
        for taint in node.spec.taints
        if taint.effect != "PreferNoSchedule" and not any(each.covers(taint) for each in pod.spec.tolerations)
    }
    is_selected = pod.spec.node_selector.items() <= node.metadata.labels.items()
    return (
        taints if is_selected and not any(each.key.startswith(_NEVER_TOLERATED) for each in taints) else None
    )


class Placement:
    def __init__(self, client: Client, namespace: str) -> None:
        self._client, self._pods = client, f"/api/v1/namespaces/{namespace}/pods"
        self._tried: set[str] = set()  # the nodes for which we have moved a gateway in vain

    def mend(self, in_use: Container[str], *, has_choice: bool) -> None:
        """Raises ApiError. `in_use` has the names of pods that carry our calls."""
        listed = self._list(self._pods, labelSelector=_PODS, limit=_MOST_PODS)
        pods = [pod for pod in listed if not pod.metadata.deletion_timestamp]
        if stuck := [pod for pod in pods if pod.has("PodScheduled", "False")]:
            nodes = self._nodes()
            for pod in stuck:
                self._tolerate(pod, nodes)
        elif len({pod.spec.node_name for pod in pods} - {""}) > 1:
            self._tried.clear()
        elif has_choice and len(pods) > 1 and _are_at_rest(listed):
            self._move(min(pods, key=lambda pod: pod.metadata.name in in_use))

    def _tolerate(self, pod: Placed, nodes: list[Placed]) -> None:
        """The taints of the node that has the fewest, if every node has some."""
        possible = [taints for node in nodes if (taints := obstacles(pod, node)) is not None]
        if taints := min(possible, key=len, default=None):
            added = [Toleration(taint.key, "Exists", effect=taint.effect) for taint in taints]
            spec = {"tolerations": msgspec.to_builtins([*pod.spec.tolerations, *added])}
            self._client.call("PATCH", f"{self._pods}/{pod.metadata.name}", body={"spec": spec})
            fields = {"pod": pod.metadata.name, "taints": sorted(taint.key for taint in taints)}
            log.info("a gateway now tolerates taints, since every node has some", extra={"fields": fields})

    def _move(self, pod: Placed) -> None:
        free = {
            node.metadata.name
            for node in self._nodes()
            if node.has("Ready") and node.metadata.name != pod.spec.node_name
            # A replacement is given the same tolerations.
            if obstacles(pod, node) == set()
        }
        if free - self._tried:
            name = pod.metadata.name
            eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
            self._client.call("POST", f"{self._pods}/{name}/eviction", body=eviction)
            self._tried |= free
            fields = {"pod": name, "node": pod.spec.node_name}
            log.info("evicted a gateway, since all were on one node", extra={"fields": fields})

    def _nodes(self) -> list[Placed]:
        return self._list("/api/v1/nodes", fieldSelector="spec.unschedulable=false", limit=_MOST_NODES)

    def _list(self, path: str, **query: str | int) -> list[Placed]:
        answer = self._client.call("GET", path, query=query)
        return decode_answer(answer, Page[Placed], f"the answer for {path} is not a list").items or []


def _are_at_rest(pods: list[Placed]) -> bool:
    """A rollout or a drain may part them by itself, and has the spare lane."""
    versions = {pod.metadata.labels.get("pod-template-hash") for pod in pods}
    return len(versions) == 1 and all(
        pod.has("Ready") and not pod.metadata.deletion_timestamp for pod in pods
    )
