"""The seed's pods that run us, as the router and `fleet` find them."""

import msgspec

from chains.addresses import Address, parse_address
from kubeletdnat.cluster.api.failures import Json, decode_or
from kubeletdnat.cluster.watch import Resource

LABEL, PORT_NAME, ANSWER_PATH = "kubeletdnat.io/run", "dnat-metrics", "/wireguard"
_DEFAULT_PORT = 8090
# Our manifests give these names to the pods that are no control plane's.
_OTHER_PARTS = {f"kubeletdnat-{part}" for part in ("router", "gateway", "wireguard-gateway", "node")}


class Pod(msgspec.Struct, frozen=True, gc=False):
    name: str  # with its namespace, as NAMESPACE/NAME
    uid: str = ""
    created: str = ""
    control_plane: str = ""  # NAMESPACE/WORKLOAD, or NAMESPACE for a bare pod. Empty if it is another part
    addresses: tuple[Address, ...] = ()  # none once it has ended, since another pod may have them
    port: int = _DEFAULT_PORT
    starts: int = 0  # of the container with that port, whose key may be new each time
    is_unready: bool = False
    is_leaving: bool = False
    has_ended: bool = False  # an evicted one stays for long


class Answer(msgspec.Struct, rename="camel"):
    """What a replica serves at `ANSWER_PATH`, for routers of any version."""

    public_key: str = ""
    listen_port: int = 0
    unreached: bool = False  # by any gateway

    def __str__(self) -> str:
        return msgspec.json.encode(self).decode() + "\n"


class _Wire(msgspec.Struct, frozen=True, gc=False, rename="camel"):
    pass


class _Owner(_Wire, frozen=True):
    name: str = ""
    controller: bool = False


class _Metadata(_Wire, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    labels: dict[str, str] = {}
    owner_references: tuple[_Owner, ...] = ()


class _Port(_Wire, frozen=True):
    name: str = ""
    container_port: int = 0


class _Container(_Wire, frozen=True):
    """Its spec, or its status."""

    name: str = ""
    ports: tuple[_Port, ...] = ()
    restart_count: int = 0
    started: bool = False


class _Spec(_Wire, frozen=True):
    init_containers: tuple[_Container, ...] = ()
    containers: tuple[_Container, ...] = ()


class _Address(_Wire, frozen=True):
    ip: str = ""


class _Condition(_Wire, frozen=True):
    type: str = ""
    status: str = ""


class _Status(_Wire, frozen=True):
    phase: str = ""
    addresses: tuple[_Address, ...] = msgspec.field(default=(), name="podIPs")
    conditions: tuple[_Condition, ...] = ()
    init_container_statuses: tuple[_Container, ...] = ()
    container_statuses: tuple[_Container, ...] = ()


class _Object(_Wire, frozen=True):
    metadata: _Metadata = _Metadata()
    spec: _Spec = _Spec()
    status: _Status = _Status()


def decode_pod(raw: Json) -> tuple[str, Pod]:
    wire = decode_or(_Object(), raw)
    metadata, spec, status = wire.metadata, wire.spec, wire.status
    ports = [
        (container.name, port.container_port)
        for container in spec.init_containers + spec.containers
        for port in container.ports
        if port.name == PORT_NAME and 0 < port.container_port < 65536
    ]
    container, port = ports[0] if ports else ("kubeletdnat", _DEFAULT_PORT)
    states = [
        each for each in status.init_container_statuses + status.container_statuses if each.name == container
    ]
    has_ended = status.phase in ("Succeeded", "Failed")
    addresses = () if has_ended else status.addresses
    return metadata.resource_version, Pod(
        metadata.name and f"{metadata.namespace}/{metadata.name}",
        metadata.uid,
        metadata.creation_timestamp or "",
        _control_plane(metadata),
        tuple(filter(None, (parse_address(each.ip) for each in addresses))),
        port,
        sum(each.restart_count + each.started for each in states),
        _Condition("Ready", "False") in status.conditions,
        bool(metadata.deletion_timestamp),
        has_ended,
    )


def _control_plane(metadata: _Metadata) -> str:
    if metadata.labels.get("app.kubernetes.io/name") in _OTHER_PARTS:
        return ""
    owner = next((each.name for each in metadata.owner_references if each.controller), "")
    # A Deployment names each ReplicaSet after itself and this.
    workload = owner.removesuffix(f"-{metadata.labels.get('pod-template-hash', '')}")
    return f"{metadata.namespace}/{workload}" if workload else metadata.namespace


PODS = Resource("pods", "/api/v1/pods", decode_pod, f"{LABEL}=true")
