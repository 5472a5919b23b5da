"""Members of the tunnel that are not Nodes: replicas and gateways. Each announces itself in a Lease."""

from functools import partial

import msgspec

from kubeletdnat.cluster.api.failures import Json, decode_or
from kubeletdnat.cluster.api.objects import Object
from kubeletdnat.cluster.node import SILENT, Announcement
from kubeletdnat.cluster.watch import Resource

# These names are a stored format.
ADDRESSES_ANNOTATION = "kubeletdnat.io/addresses"
LEAVING_ANNOTATION = "kubeletdnat.io/leaving"
GATEWAY_ANNOTATION = "kubeletdnat.io/gateway-in-use"
FAILOVERS_ANNOTATION = "kubeletdnat.io/failovers"
DRAINS_ANNOTATION = "kubeletdnat.io/drains"
LANES_ANNOTATION = "kubeletdnat.io/lanes"
HEARS_ANNOTATION = "kubeletdnat.io/hears"
WAITING_ANNOTATION = "kubeletdnat.io/waiting"
TROUBLE_ANNOTATION = "kubeletdnat.io/trouble"
ASKS_ANNOTATION = "kubeletdnat.io/asks"
MAPS_ANNOTATION = "kubeletdnat.io/maps"
SETTINGS_ANNOTATION = "kubeletdnat.io/settings"
INSTALLS_ANNOTATION = "kubeletdnat.io/installs"
# Of a list in a report, and of its text.
MOST_LISTED, LONGEST_TROUBLE = 64, 400
# A member has one in each family. With no limit, one Lease could claim the whole member network.
_MOST_ADDRESSES = 4
# The API server holds a Lease to this, but not what is posted on a board.
_LONGEST_TTL = 2**31 - 1


class Report(msgspec.Struct, frozen=True):
    """What a member tells the others of its state."""

    is_leaving: bool = False  # a gateway asks replicas to move
    gateway: str = ""  # the public key of the one that a replica uses, if that answers
    failovers: int = 0
    hears: tuple[str, ...] = ()  # the public keys of the peers that answer it through the tunnel
    is_waiting: bool = False  # it has no tunnel yet, and asks those that have one to say so
    trouble: str = ""  # why one of its steps fails
    asks: tuple[str, ...] = ()  # a replica wants to know where some access addresses lead
    maps: tuple[str, ...] = ()  # a gateway's answers. `plan/doubts.py` has the form of both
    drains: tuple[str, ...] = ()  # the keys of the gateways that a replica has left, and still has streams on

    def annotations(self) -> dict[str, str]:
        """An empty value stands for no annotation."""
        return {
            LEAVING_ANNOTATION: "true" if self.is_leaving else "",
            GATEWAY_ANNOTATION: self.gateway,
            FAILOVERS_ANNOTATION: str(self.failovers or ""),
            HEARS_ANNOTATION: ",".join(self.hears[:MOST_LISTED]),
            WAITING_ANNOTATION: "true" if self.is_waiting else "",
            TROUBLE_ANNOTATION: self.trouble[:LONGEST_TROUBLE],
            ASKS_ANNOTATION: ",".join(self.asks[:MOST_LISTED]),
            MAPS_ANNOTATION: ",".join(self.maps[:MOST_LISTED]),
            DRAINS_ANNOTATION: ",".join(self.drains),
        }


class Member(msgspec.Struct, frozen=True):
    """A replica of the control plane."""

    name: str
    created: str = ""
    announcement: Announcement = SILENT
    addresses: tuple[str, ...] = ()  # inside the tunnel, as unchecked text
    ttl: int = 0  # seconds
    version: str = ""  # each renewal changes it
    holder: str = ""  # its host's name, which in a pod is the pod's
    report: Report = Report()
    settings: str = ""  # those that both ends must share, as unchecked text. Version 0.1 announces none
    posted: str = ""  # when, by its own clock, it last wrote on its board, while that stands in for its Lease
    has_lane_1: bool = False  # a gateway maps the twin networks too
    installs: bool = False  # a replica has --install-gateways

    @property
    def is_on_board(self) -> bool:
        return bool(self.posted)

    @property
    def is_nobody(self) -> bool:
        """A webhook may strip a Lease of its annotations. Such a Lease holds no name."""
        return not self.announcement.key


class Gateway(Member, frozen=True):
    pass


# By the label of their Leases. Versions that have no gateways watch only the first.
KINDS = {"kubeletdnat.io/member": Member, "kubeletdnat.io/gateway": Gateway}


class _Spec(msgspec.Struct, rename="camel"):
    lease_duration_seconds: int | None = None
    holder_identity: str | None = None
    renew_time: str | None = None


class Lease(Object):
    spec: _Spec | None = None


def leases(namespace: str, label: str) -> Resource[Member]:
    path = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
    return Resource("leases", path, partial(decode_member, kind=KINDS[label]), label)


def decode_member(raw: Json, kind: type[Member] = Member) -> tuple[str, Member]:
    """A Lease's resource version and its member, which has no name if it is not a Lease."""
    lease = decode_or(Lease(), raw)
    metadata, notes, spec = lease.metadata, lease.metadata.annotations, lease.spec or _Spec()
    failovers = notes.get(FAILOVERS_ANNOTATION, "")[:9]
    return metadata.resource_version, kind(
        name=metadata.name,
        created=metadata.creation_timestamp or "",
        announcement=msgspec.convert(notes, Announcement),
        addresses=tuple(filter(None, notes.get(ADDRESSES_ANNOTATION, "").split(",", _MOST_ADDRESSES - 1))),
        ttl=min(max(spec.lease_duration_seconds or 0, 0), _LONGEST_TTL),
        version=metadata.resource_version,
        holder=(spec.holder_identity or "")[:253],
        report=Report(
            is_leaving=notes.get(LEAVING_ANNOTATION) == "true",
            gateway=notes.get(GATEWAY_ANNOTATION, ""),
            failovers=int(failovers) if failovers.isdecimal() else 0,
            hears=_listed(notes.get(HEARS_ANNOTATION, "")),
            is_waiting=notes.get(WAITING_ANNOTATION) == "true",
            trouble=notes.get(TROUBLE_ANNOTATION, "")[:LONGEST_TROUBLE],
            asks=_listed(notes.get(ASKS_ANNOTATION, "")),
            maps=_listed(notes.get(MAPS_ANNOTATION, "")),
            drains=_listed(notes.get(DRAINS_ANNOTATION, "")),
        ),
        settings=notes.get(SETTINGS_ANNOTATION, ""),
        has_lane_1="1" in _listed(notes.get(LANES_ANNOTATION, "")),
        installs=notes.get(INSTALLS_ANNOTATION) == "true",
    )


def _listed(text: str) -> tuple[str, ...]:
    return tuple(filter(None, text.split(",", MOST_LISTED)[:MOST_LISTED]))
