"""From a Node's JSON to the slim `Node`.

This runs for every heartbeat. The structs name only the fields that we use, so msgspec skips the rest of
the object without building it. Every field may be null, which Go reads as the zero value.
"""

import msgspec

from kubeletdnat.cluster.api.failures import UNDECODABLE, Json, decode_or
from kubeletdnat.cluster.node import (
    ENDPOINT_ANNOTATION,
    KEY_ANNOTATION,
    PORT_ANNOTATION,
    SILENT,
    Announcement,
    Node,
    NodeAddress,
)

# Looking a type up here also gives every Node the same string object for it.
_ADDRESS_TYPES: dict[str | None, str] = {"InternalIP": "InternalIP", "ExternalIP": "ExternalIP"}
_NAME_TYPES, _MOST_NAMES, _LONGEST_NAME = ("Hostname", "InternalDNS", "ExternalDNS"), 8, 253


class _Wire(msgspec.Struct, frozen=True, gc=False, rename="camel"):
    pass


class _Annotations(_Wire, frozen=True):
    key: str | None = msgspec.field(default=None, name=KEY_ANNOTATION)
    endpoint: str | None = msgspec.field(default=None, name=ENDPOINT_ANNOTATION)
    port: str | None = msgspec.field(default=None, name=PORT_ANNOTATION)


class _Metadata(_Wire, frozen=True):
    name: str = ""
    resource_version: str | None = None
    creation_timestamp: str | None = None
    annotations: _Annotations | None = None


class _Spec(_Wire, frozen=True):
    pod_cidr: str | None = msgspec.field(default=None, name="podCIDR")
    pod_cidrs: tuple[str | None, ...] | None = msgspec.field(default=None, name="podCIDRs")


class _Address(_Wire, frozen=True):
    type: str | None = None
    address: str | None = None


class _Condition(_Wire, frozen=True):
    type: str | None = None
    status: str | None = None


class _Endpoint(_Wire, frozen=True):
    port: int | None = msgspec.field(default=None, name="Port")


class _DaemonEndpoints(_Wire, frozen=True):
    kubelet_endpoint: _Endpoint | None = None


class _Status(_Wire, frozen=True):
    addresses: tuple[_Address | None, ...] | None = None
    conditions: tuple[_Condition | None, ...] | None = None
    daemon_endpoints: _DaemonEndpoints | None = None


class _Object(_Wire, frozen=True):
    metadata: _Metadata
    spec: _Spec | None = None
    status: _Status | None = None


_decode = msgspec.json.Decoder(_Object).decode
_NO_SPEC, _NO_STATUS = _Spec(), _Status()


def decode_node(raw: Json) -> tuple[str, Node]:
    """The object's resourceVersion and its Node.

    A field of the wrong type gives a Node with a `defect`. What is no object gives one with no name.
    """
    try:
        wire = _decode(raw)
    except UNDECODABLE as error:
        return _salvage(raw, error)
    metadata, spec, status = wire.metadata, wire.spec or _NO_SPEC, wire.status or _NO_STATUS
    addresses = [
        NodeAddress(_ADDRESS_TYPES[entry.type], entry.address or "")
        for entry in status.addresses or ()
        if entry and entry.type in _ADDRESS_TYPES
    ]
    names = [
        entry.address[:_LONGEST_NAME]
        for entry in status.addresses or ()
        if entry and entry.type in _NAME_TYPES and entry.address and entry.address != metadata.name
    ]
    endpoint = status.daemon_endpoints and status.daemon_endpoints.kubelet_endpoint
    return metadata.resource_version or "", Node(
        metadata.name,
        metadata.creation_timestamp or "",
        _is_ready(status),
        tuple(addresses),
        (endpoint.port or 0) if endpoint else 0,
        tuple(filter(None, spec.pod_cidrs or (spec.pod_cidr,))),
        _announcement(metadata.annotations),
        names=tuple(names[:_MOST_NAMES]),
    )


def _is_ready(status: _Status) -> bool:
    for condition in status.conditions or ():
        if condition and condition.type == "Ready":
            return condition.status == "True"
    return False


def _announcement(found: _Annotations | None) -> Announcement:
    if found and (found.key or found.endpoint or found.port):
        return Announcement(found.key or "", found.endpoint or "", found.port or "")
    return SILENT


class _Identity(_Wire, frozen=True):
    """Left undecoded, so that one bad field does not cost us the others."""

    name: msgspec.Raw = msgspec.Raw()
    resource_version: msgspec.Raw = msgspec.Raw()
    creation_timestamp: msgspec.Raw = msgspec.Raw()


class _Damaged(_Wire, frozen=True):
    metadata: _Identity = _Identity()


def _salvage(raw: Json, error: Exception) -> tuple[str, Node]:
    identity = decode_or(_Damaged(), raw).metadata
    name, version, created = (decode_or("", field) for field in msgspec.structs.astuple(identity))
    # msgspec's message gives the two types and the field's path, never the value.
    defect = str(error) if isinstance(error, msgspec.DecodeError) else "a field is not UTF-8 text"
    return version, Node(name, created, defect=defect)
