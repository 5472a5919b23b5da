"""The cluster at one moment, for the commands that run once."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, NamedTuple

from chains.addresses import Destination
from kubeletdnat.cluster import board, watch
from kubeletdnat.cluster.member import Member
from kubeletdnat.cluster.node import Node
from kubeletdnat.cluster.watch import Progress
from kubeletdnat.config import Config

if TYPE_CHECKING:
    from kubeletdnat.cluster.api.client import Client


class Snapshot(NamedTuple):
    nodes: dict[str, Node]
    members: dict[str, dict[str, Member]]  # by the label of their Leases
    api: frozenset[Destination]  # where we reach the API server
    source: str

    @property
    def all_members(self) -> list[Member]:
        return [member for alike in self.members.values() for member in alike.values()]

    def lease(self, label: str | None, key: str | None) -> Member | None:
        alike = self.members.get(label or "", {}).values()
        return next((member for member in alike if member.announcement.key == key), None)


def connect(config: Config) -> Client:
    from kubeletdnat.cluster.api.client import Client  # slow to import, and a file does without

    return Client(config.kubeconfig, config.context, config.master, config.tls_server_name)


def take(config: Config, progress: Progress | None = None, patience: float = watch.PAGE_TIMEOUT) -> Snapshot:
    """The lists share `--timeout`. Where that is 0, each page gets `patience`."""
    if config.nodes_file is not None:
        from kubeletdnat.cluster.files import read_nodes

        nodes = {node.name: node for node in read_nodes(config.nodes_file, config.selector)}
        api = connect(config).endpoints() if config.kubeconfig or config.master else frozenset()
        return Snapshot(nodes, {}, api, "stdin" if config.nodes_file == "-" else config.nodes_file)
    client = connect(config)
    deadline = time.monotonic() + config.timeout
    nodes = watch.list_all(
        client, watch.nodes(str(config.selector or "")), config.timeout, progress, patience
    )
    members = {}
    for label in config.watched_leases:
        left = config.timeout and max(0.1, round(deadline - time.monotonic(), 1))
        members[label] = board.list_members(client, config.member_namespace, label, left, patience)
    return Snapshot(nodes, members, client.endpoints(), client.server)
