"""The addresses behind a Service, and how a connection from this host gets to each."""

from collections.abc import Callable, Iterator
from enum import StrEnum
from itertools import islice
from typing import NamedTuple

from chains.addresses import Address, Destination
from chains.ruleset import Exemption
from kubeletdnat.cluster.services import Service
from kubeletdnat.config import Config
from kubeletdnat.plan.calls import Call, call_to
from kubeletdnat.plan.desired import Desired

_MOST_CLUSTER_IPS = 20  # each port counts

# Whether a route, which the VPN may have pushed, leads an address into the tunnel.
IsRouted = Callable[[Address], bool]


class Part(StrEnum):
    CLUSTER_IP = "ClusterIP"
    ENDPOINT = "endpoint"


class Target(NamedTuple):
    destination: Destination
    call: Call | None  # None if nothing leads to the hosted cluster
    kept_by: Exemption | None = None  # if that is why
    service: Service | None = None
    part: Part | None = None
    is_needed: bool = True  # false for the part of a Service that the API server is not known to dial

    @property
    def lacks_a_flag(self) -> bool:
        return not (self.call or self.kept_by)

    def __str__(self) -> str:
        if not self.service:
            return str(self.destination)
        return f"{self.part} {self.destination} of {name_of(self.service)}"


def name_of(service: Service) -> str:
    users = service.users
    more = f" and {len(users) - 1} more" if len(users) > 1 else ""
    return str(service.reference) + (f" ({users[0]}{more})" if users else "")


def target_at(destination: Destination, desired: Desired, config: Config, is_routed: IsRouted) -> Target:
    frame = desired.frame
    if call := call_to(destination, desired, config):
        return Target(destination, call)
    if kept_by := next((each for each in frame.exempt + config.kept_local if each.covers(destination)), None):
        return Target(destination, None, kept_by)
    if config.role.dials and not config.has_socket and is_routed(destination.address):
        return Target(destination, Call("", destination, destination.address, config.interface))
    return Target(destination, None)


def targets_of(
    service: Service, desired: Desired, config: Config, is_routed: IsRouted, most_endpoints: int
) -> list[Target]:
    """The API server dials the ClusterIP, or with --enable-aggregator-routing an endpoint."""
    # A mesh with no gateway carries pods alone.
    by_endpoints = config.aggregator_routing or desired.needs_agents or not service.cluster_ips

    def targets(part: Part, destinations: tuple[Destination, ...], family: int) -> Iterator[Target]:
        is_needed = by_endpoints == (part == Part.ENDPOINT) and family == service.family
        for destination in (each for each in destinations if each.address.version == family):
            target = target_at(destination, desired, config, is_routed)
            # Nobody needs a flag for a Service's second family.
            if target.call or family == service.family:
                yield target._replace(service=service, part=part, is_needed=is_needed)

    found: list[Target] = []
    for family in sorted((4, 6), key=lambda family: family != service.family):
        if not config.aggregator_routing:
            found += islice(targets(Part.CLUSTER_IP, service.cluster_ips, family), _MOST_CLUSTER_IPS)
        # Those with no way first, so that the limit hides none.
        endpoints = islice(targets(Part.ENDPOINT, service.endpoints or (), family), 1000)
        found += sorted(endpoints, key=lambda target: target.call is not None)[:most_endpoints]
    return found
