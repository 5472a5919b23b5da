"""A member of the mesh that is not a Node. It announces itself in a Lease."""

import msgspec

from kubeletdnat.cluster.node import (
    ENDPOINT_ANNOTATION,
    KEY_ANNOTATION,
    PORT_ANNOTATION,
    SILENT,
    Announcement,
)
from kubeletdnat.cluster.watch import Resource

# These names are a stored format.
MEMBER_LABEL = "kubeletdnat.io/member"
ADDRESSES_ANNOTATION = "kubeletdnat.io/addresses"


class Member(msgspec.Struct, frozen=True):
    name: str
    created: str = ""
    announcement: Announcement = SILENT
    addresses: tuple[str, ...] = ()  # inside the tunnel, as unchecked text
    ttl: int = 0  # seconds
    version: str = ""  # each renewal changes it


class _Metadata(msgspec.Struct, rename="camel"):
    name: str
    resource_version: str = ""
    creation_timestamp: str | None = None
    annotations: dict[str, str] | None = None


class _Spec(msgspec.Struct, rename="camel"):
    lease_duration_seconds: int | None = None


class _Lease(msgspec.Struct):
    metadata: _Metadata
    spec: _Spec | None = None


def members(namespace: str) -> Resource[Member]:
    path = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
    return Resource("leases", path, decode_member, MEMBER_LABEL)


def decode_member(raw: bytes | memoryview | msgspec.Raw) -> tuple[str, Member]:
    """A Lease's resource version and its member. Raises ValueError if it is not a Lease."""
    try:
        lease = msgspec.json.decode(raw, type=_Lease)
    except msgspec.DecodeError as error:
        raise ValueError(f"not a Lease: {error}") from None
    metadata, notes = lease.metadata, lease.metadata.annotations or {}
    return metadata.resource_version, Member(
        name=metadata.name,
        created=metadata.creation_timestamp or "",
        announcement=Announcement(
            *(notes.get(name, "") for name in (KEY_ANNOTATION, ENDPOINT_ANNOTATION, PORT_ANNOTATION))
        ),
        addresses=tuple(filter(None, notes.get(ADDRESSES_ANNOTATION, "").split(","))),
        ttl=(lease.spec and lease.spec.lease_duration_seconds) or 0,
        version=metadata.resource_version,
    )
