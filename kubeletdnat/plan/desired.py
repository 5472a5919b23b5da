"""The desired state: one value that says all that the kernel should hold."""

from collections.abc import Collection, Mapping, Set
from typing import NamedTuple

from chains.addresses import Address, Destination
from chains.ruleset import Changes, Frame, Translations
from kubeletdnat.cluster.member import Member, Report
from kubeletdnat.cluster.node import Node
from kubeletdnat.plan.frozen_map import FrozenMap
from kubeletdnat.plan.gateways import Gateways
from kubeletdnat.plan.mapping import Addressing
from kubeletdnat.plan.problems import Problem
from kubeletdnat.plan.routes import Routing
from kubeletdnat.plan.seed import Seed
from kubeletdnat.plan.topology import Peer
from kubeletdnat.plan.unreached import Unreached
from kubeletdnat.plan.ways import Entry, Key, Outlook


class NodePlan(NamedTuple):
    """What one node gets."""

    node: Node
    addressing: Addressing
    access: tuple[Address, ...]
    via: Mapping[Address, Address]  # by target, the access or transit address that leads to it
    translations: Translations  # with no refusals
    problems: tuple[Problem, ...]
    peer: Peer | None = None

    @property
    def goes_by_name(self) -> bool:
        """It lists no address, so the egress socket asks a gateway for one."""
        return not (self.addressing.addresses or self.addressing.problems)

    @property
    def transit(self) -> list[Address]:
        """The transit addresses that stand in for access addresses."""
        return [each for each in self.via.values() if each not in self.access]


class MeshLink(NamedTuple):
    addresses: tuple[Address, ...] = ()
    mtu: int = 0


class Delta(NamedTuple):
    """What the last observations changed in the large parts, so that no step has to compare them."""

    translations: Changes
    node_addresses: dict[Address, bool]  # whether each has come or gone
    node_routes: bool
    peers: Collection[str]  # their keys
    nodes: Collection[str]  # the names of those that were observed
    problems: dict[str, tuple[Problem, ...]]  # by name
    ways: Mapping[Key, Entry | None]


class Desired(NamedTuple):
    """It never changes, so any thread may read it. The large parts have no order."""

    frame: Frame
    translations: Translations
    refused: Set[Destination]  # among those
    node_addresses: Collection[Address]  # where a node masquerades its pods
    routing: Routing
    node_routes: Set[Address]
    link: MeshLink  # empty outside a mesh
    peers: FrozenMap[str, Peer]  # by key
    balanced: tuple[Peer, ...]  # those that have a balancer
    gateways: Gateways
    report: Report  # the questions or answers that we announce
    sysctls: tuple[str, ...]  # to be on, as paths below /proc/sys/net
    # With --egress-socket its relay has these, and the kernel has no translations.
    ways: Mapping[Key, Entry]
    outlook: Outlook
    seed: Seed  # a router's
    delta: Delta

    # Where all that comes from.
    nodes: Mapping[str, NodePlan]
    holders: Mapping[Destination, str]  # the node that each translation is there for
    problems: Mapping[str, tuple[Problem, ...]]  # of nodes and members, by name
    first_problems: Mapping[str, int]  # how many nodes have each reason first
    has_joined: bool  # false in a mesh, while the cluster does not know us
    replicas: Mapping[str, Member]  # by their name as a peer
    needs_agents: bool  # the nodes are reached by the mesh, and not by gateways
    has_gateway: bool  # we are a WireGuard gateway, or have one for whatever no node's agent takes
    expects_gateways: bool  # we are a replica that reaches nodes by gateways, even if there is none now
    why_unreached: Unreached | None  # on a replica that no gateway answers

    @property
    def rules(self) -> int:
        """How many translations lead somewhere."""
        return len(self.translations) - len(self.refused)
