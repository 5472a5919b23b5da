"""What --install-gateways keeps in the hosted cluster. gateways.json is generated from the chart."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kubeletdnat.config import PREFIX, Config

Object = dict[str, Any]

_NAMESPACE = "NAMESPACE"  # in the file


def wanted(config: Config) -> list[Object]:
    """What narrows a right comes before that right, and the Deployment comes last."""
    text = Path(__file__).with_name("gateways.json").read_text()
    shipped = json.loads(text.replace(f'"{_NAMESPACE}"', json.dumps(config.member_namespace)))
    fields = json.loads(config.gateway_pod)
    deployment = shipped["hostNetwork" if fields.get("hostNetwork") else "podNetwork"]
    pod = deployment["spec"]["template"]["spec"]
    if 6 not in config.families:  # only IPv6 needs a privilege to turn forwarding on
        del pod["initContainers"]
    ours = [
        {"name": PREFIX + flag.removeprefix("--").replace("-", "_").upper(), "value": text}
        for flag, text in _flags(config).items()
        if text
    ]
    for container in (*pod.get("initContainers", ()), *pod["containers"]):
        container["image"] = config.gateway_image
        container["env"] += ours
    for container, given in zip(pod["containers"], fields.pop("containers", ()), strict=False):
        container |= given | {"env": container["env"] + given.get("env", [])}
    pod |= fields
    return [*shipped["objects"], deployment]


def collection(thing: Object) -> str:
    version, namespace = thing["apiVersion"], thing["metadata"].get("namespace")
    plural = re.sub("y$", "ie", thing["kind"].lower()) + "s"
    place = f"/namespaces/{namespace}" if namespace else ""
    return f"/{'apis' if '/' in version else 'api'}/{version}{place}/{plural}"


def path(thing: Object) -> str:
    return f"{collection(thing)}/{thing['metadata']['name']}"


def _flags(config: Config) -> dict[str, str]:
    def listed(items: Iterable[object]) -> str:
        return ",".join(map(str, items))

    return config.shared_flags | {
        "--member-namespace": config.member_namespace,
        "--member-network": listed(config.member_networks),
        "--member-ttl": f"{config.member_ttl:.3f}s",
        "--route": listed(config.routes),
        "--cluster-cidr": listed(config.cluster_cidrs),
        "--path-mtu": "" if config.path_mtu is None else str(config.path_mtu),
        # For its doctor.
        "--default-kubelet-port": str(config.default_port),
        "--extra-port": listed(config.extra_ports),
        "--aggregator-routing": "true" if config.aggregator_routing else "",
    }
