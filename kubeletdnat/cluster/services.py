"""The Services that the API server dials, for webhooks and aggregated APIs, and the addresses behind them."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable, Iterator
from ipaddress import ip_network
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

import msgspec

from chains.addresses import Destination, Network, parse_address
from kubeletdnat.cluster.api.failures import NotFoundError, decode_answer, one_line
from kubeletdnat.cluster.api.objects import Object, Page
from kubeletdnat.cluster.api.request import Request
from kubeletdnat.cluster.webhooks import ClientConfig, Labels, ServiceReference, Webhook
from kubeletdnat.errors import ApiError

if TYPE_CHECKING:
    from kubeletdnat.cluster.api.client import Session

T = TypeVar("T")

MOST_SERVICES = 2000
_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")
_POD_NAME = re.compile(r"[a-z0-9][-.a-z0-9]*")


class Reference(NamedTuple):
    namespace: str
    name: str
    port: str = ""  # a number or a name. Empty for all

    def __str__(self) -> str:
        return one_line(f"service/{self.namespace}/{self.name}" + (f":{self.port}" if self.port else ""))

    @property
    def is_valid(self) -> bool:
        return all(map(_LABEL.fullmatch, (self.namespace, self.name, self.port or "all")))


class Service(NamedTuple):
    reference: Reference
    users: tuple[str, ...] = ()  # the webhooks and aggregated APIs that name it
    family: int = 4  # its first, which is the one that the API server dials
    cluster_ips: tuple[Destination, ...] = ()
    endpoints: tuple[Destination, ...] | None = None  # the ready ones, if we may know
    external_name: str = ""
    fault: str = ""  # why there is nothing to dial


class Kind(NamedTuple):
    """Of the objects that can name a Service."""

    noun: str
    path: str
    page_size: int


_ADMISSION = "/apis/admissionregistration.k8s.io/v1"
# A CRD can take megabytes, and no selector picks those with a webhook.
CONVERSION = Kind("conversion webhook of", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", 8)
ADMISSION = (
    Kind("validating webhook", f"{_ADMISSION}/validatingwebhookconfigurations", 20),
    Kind("mutating webhook", f"{_ADMISSION}/mutatingwebhookconfigurations", 20),
)
KINDS = (
    *ADMISSION,
    Kind("aggregated API", "/apis/apiregistration.k8s.io/v1/apiservices", 250),
    CONVERSION,
)
# The API server answers for this one itself, by loopback.
_ITSELF = Reference("default", "kubernetes", "443")

Use = tuple[Reference, str]  # and by whom


class TooManyError(ApiError):
    """More time would not help."""


class _WithSpec(msgspec.Struct, Generic[T]):
    spec: T


class _Conversion(msgspec.Struct):
    webhook: Webhook | None = None


class _UserSpec(ClientConfig):
    conversion: _Conversion | None = None


class _User(Object):
    """An object of any of the `KINDS`."""

    webhooks: list[Webhook] | None = None
    spec: _UserSpec = msgspec.field(default_factory=_UserSpec)


class _Port(msgspec.Struct):
    name: str = ""
    port: int | None = None
    protocol: str = "TCP"


class _ServiceSpec(msgspec.Struct, rename="camel"):
    type: str = ""
    external_name: str = ""
    ports: list[_Port] = []
    cluster_ips: list[str] = msgspec.field(default=[], name="clusterIPs")
    ip_families: list[str] = []


class _Conditions(msgspec.Struct):
    ready: bool | None = None  # unknown counts as ready


class _Endpoint(msgspec.Struct):
    addresses: list[str]
    conditions: _Conditions = msgspec.field(default_factory=_Conditions)


class _Slice(msgspec.Struct):
    endpoints: list[_Endpoint] | None = None
    ports: list[_Port] | None = None


class _Ranges(msgspec.Struct):
    cidrs: list[str] = []


class Reader:
    """One look at the cluster. Nothing is asked twice, and `unread` says what could not be had."""

    def __init__(self, session: Session, seconds: float, patience: float) -> None:
        """`seconds` is for all that is asked of it, and `patience` for each answer."""
        self._session, self._patience = session, patience
        self._deadline = time.monotonic() + seconds
        # However many CRDs there are, time must be left to look up the Services.
        self._list_deadline = self._deadline - seconds / 3
        self.unread: list[ApiError] = []
        self.webhooks: dict[Kind, list[Webhook]] = {}  # of each kind whose `uses` were read to the end

    def uses(self, kind: Kind) -> list[Use]:
        """As many as could be read."""
        found: list[Use] = []
        webhooks: list[Webhook] = []
        try:
            for user in self._list(kind.path, Page[_User], self._list_deadline, limit=kind.page_size):
                found += _uses_in(user, kind)
                webhooks += user.webhooks or ()
            self.webhooks[kind] = webhooks
        except ApiError as error:
            self.unread.append(error)
        return found

    def services(self, uses: Iterable[Use]) -> list[Service]:
        users: dict[Reference, list[str]] = {}
        for reference, user in uses:
            users.setdefault(reference, []).append(user)
        if len(users) > MOST_SERVICES:
            self.unread.append(TooManyError(f"we follow at most {MOST_SERVICES} Services, of {len(users)}"))
        found = []
        for reference in list(users)[:MOST_SERVICES]:
            if service := self.service(reference):
                found.append(service._replace(users=tuple(users[reference])))
            elif self.unread[-1].status != 403:
                break  # the next would fare no better. A right, though, can be for one namespace
        return found

    def service(self, reference: Reference) -> Service | None:
        """None if it cannot be read."""
        if not reference.is_valid:
            return Service(reference, fault="is not a valid name")
        request = Request("GET", f"/api/v1/namespaces/{reference.namespace}/services/{reference.name}")
        try:
            spec = self._fetch(request, _WithSpec[_ServiceSpec], self._deadline).spec
        except NotFoundError:
            return Service(reference, fault="does not exist")
        except ApiError as error:
            self.unread.append(error)
            return None
        if spec.type == "ExternalName":
            return Service(reference, external_name=one_line(spec.external_name))
        offered = [port for port in spec.ports if port.protocol == "TCP"]
        if not (ports := [port for port in offered if reference.port in ("", port.name, str(port.port))]):
            others = ", ".join(f"{port.port} {one_line(port.name)}".strip() for port in offered[:10])
            return Service(reference, fault=f"has no such TCP port; it has {others or 'none'}")
        return Service(
            reference,
            family=6 if spec.ip_families[:1] == ["IPv6"] else 4,
            cluster_ips=tuple(_destinations(spec.cluster_ips, ports)),
            endpoints=self._endpoints(reference, {port.name for port in ports}),
        )

    def namespace_labels(self, name: str) -> Labels:
        return self._labels(f"/api/v1/namespaces/{name}", {"kubernetes.io/metadata.name": name})

    def pod_labels(self, namespace: str, name: str) -> Labels:
        if not _POD_NAME.fullmatch(name):
            return Labels(is_complete=False)
        return self._labels(f"/api/v1/namespaces/{namespace}/pods/{name}", {})

    def _labels(self, path: str, implied: dict[str, str]) -> Labels:
        """They only turn "may" into yes or no, so a refusal is no failure."""
        try:
            found = self._fetch(Request("GET", path), Object, time.monotonic() + self._patience)
        except ApiError:
            return Labels(implied, is_complete=False)
        return Labels(found.metadata.labels)

    def service_networks(self) -> list[Network]:
        """Only for a hint, so a refusal or an older server is no failure."""
        path, deadline = "/apis/networking.k8s.io/v1/servicecidrs", time.monotonic() + self._patience
        try:
            ranges = self._list(path, Page[_WithSpec[_Ranges]], deadline, limit=100)
            return [ip_network(text) for each in ranges for text in each.spec.cidrs]
        except (ApiError, ValueError):
            return []

    def _endpoints(self, reference: Reference, port_names: set[str]) -> tuple[Destination, ...] | None:
        path = f"/apis/discovery.k8s.io/v1/namespaces/{reference.namespace}/endpointslices"
        selector = f"kubernetes.io/service-name={reference.name}"
        found: set[Destination] = set()
        try:
            for piece in self._list(path, Page[_Slice], self._deadline, limit=20, labelSelector=selector):
                ready = (each for each in piece.endpoints or () if each.conditions.ready is not False)
                ports = [port for port in piece.ports or () if port.name in port_names]
                found.update(_destinations((text for each in ready for text in each.addresses[:1]), ports))
        except ApiError as error:
            self.unread.append(error)
            return None
        return tuple(sorted(found, key=Destination.sort_key))

    def _list(self, path: str, page_type: type[Page[T]], deadline: float, **query: str | int) -> Iterator[T]:
        while True:  # until the deadline at the latest
            page = self._fetch(Request("GET", path, query), page_type, deadline)
            yield from page.items or ()
            if not page.metadata.next_page:
                return
            query["continue"] = page.metadata.next_page

    def _fetch(self, request: Request, kind: type[T], deadline: float) -> T:
        try:
            body = self._session.fetch(request, min(self._patience, deadline - time.monotonic()))
        except ApiError as error:
            if not error.status:  # the next request needs a new connection
                self._session.close()
            raise
        return decode_answer(body, kind, f"cannot {request.action}")


def reference_to(service: ServiceReference) -> Reference:
    return Reference(service.namespace, service.name, str(service.port))


def _uses_in(user: _User, kind: Kind) -> Iterator[Use]:
    conversion = user.spec.conversion.webhook if user.spec.conversion else None
    for name, config in (
        (user.metadata.name, user.spec),
        (user.metadata.name, conversion.client_config if conversion else None),
        *((webhook.name, webhook.client_config) for webhook in user.webhooks or ()),
    ):
        if config and config.service and (reference := reference_to(config.service)) != _ITSELF:
            yield reference, f"{kind.noun} {one_line(name)}"


def _destinations(addresses: Iterable[str], ports: list[_Port]) -> Iterator[Destination]:
    """A headless Service's "None", and an endpoint's host name, are no addresses."""
    for address in map(parse_address, addresses):
        if address is not None:
            yield from (
                Destination(address, each.port) for each in ports if each.port and 0 < each.port < 65536
            )
