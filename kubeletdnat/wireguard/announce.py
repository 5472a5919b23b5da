"""Our key and where to reach us. A node says that on its Node, and any other member in its Lease."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Collection, Iterable
from functools import partial
from typing import TYPE_CHECKING

from chains.addresses import Address, Destination, split_host_port
from kubeletdnat.cluster.api.failures import NotFoundError
from kubeletdnat.cluster.api.resolver import addresses_of
from kubeletdnat.cluster.member import Member, Report
from kubeletdnat.cluster.node import SILENT, Announcement, Node
from kubeletdnat.config import Config
from kubeletdnat.errors import ApiError, FailureLog
from kubeletdnat.host.netlink import Netlink
from kubeletdnat.wireguard.lease import OwnLease

if TYPE_CHECKING:
    from kubeletdnat.cluster.api.client import Client

log = logging.getLogger(__name__)


class Announcer:
    """For one thread. Each method does nothing more than is needed, and raises ApiError if it cannot."""

    def __init__(self, config: Config, client: Client, key: str) -> None:
        self._config, self._client, self._netlink, self._key = config, client, Netlink(), key
        self.lease = OwnLease(config, client, key)
        self._endpoints: list[str] = []
        self._refusals = FailureLog(
            "our Lease cannot be written; the board stands in", "our Lease can be written again"
        )

    def renew(self, report: Report, members: Collection[Member]) -> ApiError | None:
        """`members` are all that we know of. Returns why the Lease failed, if only the board has us."""
        if refusal := self.lease.renew(self._announcement(), report, members):
            self._refusals.failed(refusal)
        else:
            self._refusals.ended()
        return refusal

    def annotate(self, node: Node) -> None:
        patch = partial(self._client.call, "PATCH", f"/api/v1/nodes/{node.name}")
        if node.announcement != (announcement := self._announcement()):
            patch(body={"metadata": {"annotations": announcement.annotations()}})
            fields = {"node": node.name, "endpoint": announcement.endpoint}
            log.info("announced on our Node", extra={"fields": fields})
        if self._config.pod_cidrs and not node.pod_cidrs:
            # The API server lets it be set only once, so an allocator that is quicker wins.
            cidrs = [str(network) for network in self._config.pod_cidrs]
            patch(body={"spec": {"podCIDR": cidrs[0], "podCIDRs": cidrs}})
            log.info("set our pod CIDR", extra={"fields": {"node": node.name, "cidrs": cidrs}})

    def _announcement(self) -> Announcement:
        """Where no endpoint can be found for the moment, the last one stands."""
        if self._config.endpoint:
            host, port = split_host_port(self._config.endpoint) or ("", 0)
            # Resolved here and not at the peers, which take nothing from an announcement but an address.
            if addresses := _in_order(self._outgoing_addresses() if host == "auto" else addresses_of(host)):
                port = port or self._config.listen_port
                self._endpoints = [str(Destination(address, port)) for address in addresses]
            elif not self._endpoints:
                log.warning("found no address for --endpoint", extra={"fields": {"endpoint": host}})
        first, *others = self._endpoints or [""]
        listed = ",".join(others) if self._config.role.dials else ""
        return Announcement(self._key, first, str(self._config.listen_port), listed)

    def _outgoing_addresses(self) -> list[Address]:
        """The one source that the kernel picks on the default route, else on the way to the API server."""
        route = self._netlink.default_route()
        beyond = [
            *(route.gateways if route else ()),
            *sorted((end.address for end in self._client.endpoints()), key=str),
        ]
        ways = (self._netlink.way_to(address) for address in beyond if not address.is_link_local)
        sources = [way.source for way in ways if way and way.source and not way.source.is_loopback]
        # A link-local gateway says nothing of our address, but its link does.
        if not sources and route and route.link and (link := self._netlink.link(route.link)):
            return _in_order(self._netlink.addresses(link))[:1]
        return sources[:1]


def withdraw(client: Client, node_name: str) -> None:
    """While a Node announces an agent, replicas send its traffic there, and not to a gateway."""
    body = {"metadata": {"annotations": SILENT.annotations()}}
    with contextlib.suppress(NotFoundError):
        client.call("PATCH", f"/api/v1/nodes/{node_name}", body=body)


def _in_order(addresses: Iterable[Address]) -> list[Address]:
    return sorted(set(addresses), key=lambda address: (address.version, int(address)))
