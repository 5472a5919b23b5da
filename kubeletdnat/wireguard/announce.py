"""Telling the other members our key and where to reach us: a node on its Node, any other in a Lease."""

from __future__ import annotations

import hashlib
import logging
import math
import socket
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING

from chains.addresses import Address, Destination, parse_address, split_host_port
from kubeletdnat.cluster import watch
from kubeletdnat.cluster.member import ADDRESSES_ANNOTATION, SETTINGS_ANNOTATION, Member, Report, leases
from kubeletdnat.cluster.node import ENDPOINT_ANNOTATION, KEY_ANNOTATION, PORT_ANNOTATION, Announcement, Node
from kubeletdnat.config import Config
from kubeletdnat.errors import ApiError
from kubeletdnat.host.netlink import Netlink

if TYPE_CHECKING:
    from kubeletdnat.cluster.api.client import Client

_MERGE_PATCH = "application/merge-patch+json"
_NOT_FOUND, _CONFLICT = 404, 409
_MOST_OFFSETS_TRIED = 1024

log = logging.getLogger(__name__)


class Announcer:
    """For one thread. Each method does nothing more than is needed, and raises ApiError if it cannot."""

    def __init__(self, config: Config, client: Client, netlink: Netlink, key: str) -> None:
        self._config, self._client, self._netlink, self._key = config, client, netlink, key
        self._endpoint, self._label = "", config.own_lease or ""
        self._renewed_as: Announcement | None = None

    def announcement(self) -> Announcement:
        """Where no endpoint can be found for the moment, the last one stands."""
        if self._config.endpoint:
            host, port = split_host_port(self._config.endpoint) or ("", 0)
            address = self._outgoing_address() if host == "auto" else _resolve(host)
            if address is not None:
                self._endpoint = str(Destination(address, port or self._config.listen_port))
            elif not self._endpoint:
                log.warning("found no address for --endpoint", extra={"fields": {"endpoint": host}})
        return Announcement(self._key, self._endpoint, str(self._config.listen_port))

    def annotate(self, node: Node) -> None:
        patch = partial(self._client.call, "PATCH", f"/api/v1/nodes/{node.name}", content_type=_MERGE_PATCH)
        if node.announcement != (announcement := self.announcement()):
            patch(body={"metadata": {"annotations": _annotations(announcement)}})
            log.info(
                "announced on our Node", extra={"fields": {"node": node.name, "endpoint": self._endpoint}}
            )
        if self._config.pod_cidrs and not node.pod_cidrs:
            # The API server lets it be set only once, so an allocator that is quicker wins.
            cidrs = [str(network) for network in self._config.pod_cidrs]
            patch(body={"spec": {"podCIDR": cidrs[0], "podCIDRs": cidrs}})
            log.info("set our pod CIDR", extra={"fields": {"node": node.name, "cidrs": cidrs}})

    def renew_lease(self, report: Report) -> None:
        """Renew our Lease, or take a free one."""
        resource = leases(self._config.member_namespace, self._label)
        present = watch.list_all(self._client, resource, 0)
        announcement = self.announcement()
        for offset in self._offsets():
            held = present.get(self._lease_name(offset))
            if held and held.announcement.key == self._key:
                self._warn_of_a_twin(held, announcement)
                body = self._lease(offset, announcement, report, held.version)
                self._client.call("PUT", f"{resource.path}/{held.name}", body=body)
                self._renewed_as = announcement
                return
        # A Lease is named for its address, so the API server gives each address to one member.
        for offset in self._offsets():
            if self._lease_name(offset) not in present:
                try:
                    self._client.call(
                        "POST", resource.path, body=self._lease(offset, announcement, report, "")
                    )
                except ApiError as error:
                    if error.status != _CONFLICT:
                        raise
                else:
                    log.info(
                        "joined the mesh",
                        extra={"fields": {"addresses": self._addresses(offset), "endpoint": self._endpoint}},
                    )
                    return
        raise ApiError(f"no address is free in --member-network {self._config.tunnel_networks[0]}")

    def _warn_of_a_twin(self, held: Member, announcement: Announcement) -> None:
        if self._renewed_as and held.announcement not in (self._renewed_as, announcement):
            log.warning(
                "another process announces our key; replicas must not share a --key-file",
                extra={"fields": {"lease": held.name, "endpoint": held.announcement.endpoint}},
            )

    def _offsets(self) -> list[int]:
        """Into the member networks, starting at one that our key picks."""
        count = min(network.num_addresses for network in self._config.tunnel_networks) - 2
        start = int.from_bytes(hashlib.sha256(self._key.encode()).digest())
        return [1 + (start + step) % count for step in range(min(count, _MOST_OFFSETS_TRIED))]

    def _addresses(self, offset: int) -> list[str]:
        return [str(network.network_address + offset) for network in self._config.tunnel_networks]

    def _lease_name(self, offset: int) -> str:
        first = self._config.tunnel_networks[0].network_address + offset
        return "kubeletdnat-" + first.exploded.replace(".", "-").replace(":", "-")

    def _lease(
        self, offset: int, announcement: Announcement, report: Report, version: str
    ) -> dict[str, object]:
        every = _annotations(announcement) | report.annotations()
        every[SETTINGS_ANNOTATION] = self._config.shared_settings
        notes = {name: value for name, value in every.items() if value}
        return {
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {
                "name": self._lease_name(offset),
                "resourceVersion": version,
                "labels": {self._label: "true"},
                "annotations": notes | {ADDRESSES_ANNOTATION: ",".join(self._addresses(offset))},
            },
            "spec": {
                "holderIdentity": socket.gethostname(),
                "leaseDurationSeconds": math.ceil(self._config.member_ttl),
                "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            },
        }

    def _outgoing_address(self) -> Address | None:
        """The source that the kernel picks on the default route, else on the way to the API server."""
        route = self._netlink.default_route()
        beyond = [
            *(route.gateways if route else ()),
            *sorted((end.address for end in self._client.endpoints()), key=str),
        ]
        ways = (self._netlink.way_to(address) for address in beyond if not address.is_link_local)
        sources = [way.source for way in ways if way and way.source and not way.source.is_loopback]
        # A link-local gateway says nothing of our address, but its link does.
        if not sources and route and route.link and (link := self._netlink.link(route.link)):
            sources = sorted(
                self._netlink.addresses(link), key=lambda address: (address.version, int(address))
            )
        return sources[0] if sources else None


def withdraw(client: Client, node_name: str) -> None:
    """While a Node announces an agent, replicas send its traffic there, and not to a gateway."""
    body = {"metadata": {"annotations": dict.fromkeys(_annotations(Announcement("", "", "")))}}
    try:
        client.call("PATCH", f"/api/v1/nodes/{node_name}", body=body, content_type=_MERGE_PATCH)
    except ApiError as error:
        if error.status != _NOT_FOUND:
            raise


def _annotations(announcement: Announcement) -> dict[str, str | None]:
    return {
        KEY_ANNOTATION: announcement.key,
        ENDPOINT_ANNOTATION: announcement.endpoint or None,
        PORT_ANNOTATION: announcement.port,
    }


def _resolve(host: str) -> Address | None:
    """Here and not at the peers, which take nothing from an announcement but an address."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError):
        return None
    addresses = [address for *_, place in found if (address := parse_address(str(place[0]))) is not None]
    return min(addresses, key=lambda address: (address.version, int(address)), default=None)
