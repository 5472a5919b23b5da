"""Node objects as a kubelet would report them."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

from .addresses import KUBELET_PORT

Object = dict[str, Any]
Addresses = str | Iterable[str]


def node(
    name: str,
    internal: Addresses = (),
    external: Addresses = (),
    *,
    port: int = KUBELET_PORT,
    ready: bool = True,
    pod_cidrs: Addresses = (),
    labels: Mapping[str, str] | None = None,
    annotations: Mapping[str, str] | None = None,
    created: str | None = None,
    size: int = 0,
) -> Object:
    """A Node, padded with images to about `size` bytes of JSON. An API server ignores `created`."""
    resources = {"cpu": "4", "memory": "16374584Ki", "ephemeral-storage": "101430960Ki", "pods": "110"}
    cidrs = listed(pod_cidrs)
    result: Object = {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {
            "name": name,
            "creationTimestamp": created or "2024-01-01T00:00:00Z",
            "labels": {"kubernetes.io/arch": "amd64", "kubernetes.io/os": "linux", **(labels or {})},
            "annotations": {"node.alpha.kubernetes.io/ttl": "0", **(annotations or {})},
        },
        "spec": {"podCIDR": cidrs[0], "podCIDRs": cidrs} if cidrs else {},
        "status": {
            "addresses": addresses(name, internal, external),
            "daemonEndpoints": {"kubeletEndpoint": {"Port": port}},
            "conditions": conditions(ready),
            "capacity": resources,
            "allocatable": dict(resources),
            "nodeInfo": {
                "architecture": "amd64",
                "containerRuntimeVersion": "containerd://1.7.24",
                "kernelVersion": "6.1.0-28-amd64",
                "kubeletVersion": "v1.34.1",
                "machineID": _digest(name)[:32],
                "operatingSystem": "linux",
                "osImage": "Debian GNU/Linux 12 (bookworm)",
            },
        },
    }
    if size:
        count = (size - _size(result)) // _size(_image(0))
        result["status"]["images"] = [_image(number) for number in range(count)]
    return result


def addresses(name: str, internal: Addresses = (), external: Addresses = ()) -> list[Object]:
    return [
        *({"type": "InternalIP", "address": address} for address in listed(internal)),
        *({"type": "ExternalIP", "address": address} for address in listed(external)),
        {"type": "Hostname", "address": name},
    ]


def conditions(ready: bool) -> list[Object]:
    states = [
        ("MemoryPressure", "False", "KubeletHasSufficientMemory"),
        ("DiskPressure", "False", "KubeletHasNoDiskPressure"),
        ("PIDPressure", "False", "KubeletHasSufficientPID"),
        ("Ready", str(ready), "KubeletReady" if ready else "KubeletNotReady"),
    ]
    now = timestamp(datetime.now(UTC))
    times = {"lastHeartbeatTime": now, "lastTransitionTime": now}
    return [{"type": kind, "status": status, "reason": reason, **times} for kind, status, reason in states]


def timestamp(moment: datetime) -> str:
    return moment.strftime("%Y-%m-%dT%H:%M:%SZ")


def listed(values: Addresses) -> list[str]:
    return [values] if isinstance(values, str) else list(values)


def _image(number: int) -> Object:
    repository = f"registry.example/team/service-{number:03}"
    names = [f"{repository}@sha256:{_digest(repository)}", f"{repository}:v1.0.0"]
    return {"names": names, "sizeBytes": 50_000_000 + number}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _size(value: Object) -> int:
    return len(json.dumps(value, separators=(",", ":")))
