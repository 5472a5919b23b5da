"""Writes the kustomize parts, the examples and what the sidecar installs, into the checkout or a directory.

Each file is a copy of one in the chart, some of its objects, or one of manifests/templates filled in.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

Object = dict[str, Any]

CHECKOUT = Path(__file__).resolve().parents[1]
CHART = CHECKOUT / "manifests/chart"
TEMPLATES = CHECKOUT / "manifests/templates"
HELM = CHECKOUT / ".lab/kubernetes/bin/helm"

# A chart cannot refer to another's files.
FOR_THE_SEED = (
    "files/alerts.yaml",
    "files/dashboard.json",
    "files/podmonitor.yaml",
    "templates/_container.tpl",
    "templates/monitoring.yaml",
)
COPIES = {
    "bases/member-rbac/admission.yaml": "member-admission.yaml",
    "gateways/cluster/admission.yaml": "gateway-admission.yaml",
    "mesh/cluster/admission.yaml": "node-admission.yaml",
    "monitoring/alerts.yaml": "alerts.yaml",
    "monitoring/dashboard.json": "dashboard.json",
    "monitoring/podmonitor.yaml": "podmonitor.yaml",
}
CLUSTER_ROLE = ["ClusterRole", "ClusterRoleBinding"]
ROLES = [*CLUSTER_ROLE, "Role", "RoleBinding"]
ACCOUNT = ["ServiceAccount", *ROLES]
# Helm runs this beside the chart's helpers, and prints the text of each of our templates by its name.
FILL_IN = """
{{- range $path, $_ := .Files.Glob "ours/**.yaml.tpl" }}
{{ trimPrefix "ours/" $path }}: {{ tpl ($.Files.Get $path) $ | toJson }}
{{- end }}
"""


def helm(chart: Path, *options: str) -> list[Object]:
    command: list[str | Path] = [HELM, "template", "any", chart, "--namespace=kubeletdnat", *options]
    return list(filter(None, yaml.safe_load_all(subprocess.check_output(command, text=True))))


def pick(objects: list[Object], kinds: list[str], *names: str) -> list[Object]:
    found = {(each["kind"], each["metadata"]["name"].removeprefix("kubeletdnat-")): each for each in objects}
    return [found[kind, name] for name in names for kind in kinds if (kind, name) in found]


def without_components(objects: list[Object]) -> list[Object]:
    """Takes from a workload what the components and the ConfigMap add, so that users can choose those."""
    template = objects[0]["spec"]["template"]
    del template["metadata"]["labels"]["kubeletdnat.io/run"]
    pod = template["spec"]
    pod.pop("initContainers", None)
    whole = pod["containers"][0]
    container = {key: whole[key] for key in ("name", "args", "ports")}
    pod["containers"] = [container]
    if from_kubelet := [each for each in whole["env"] if "valueFrom" in each]:
        container["env"] = from_kubelet
    if key := [each for each in pod.pop("volumes", []) if each["name"] == "key"]:
        pod["volumes"] = key
        container["volumeMounts"] = [each for each in whole["volumeMounts"] if each["name"] == "key"]
    for each in objects:
        del each["metadata"]["namespace"]
    return objects


def without_hooks(objects: list[Object]) -> list[Object]:
    """The cleanup as a part of its own, which knows nothing of the agents' settings."""
    for each in objects:
        del each["metadata"]["annotations"]
        for named in (each["metadata"], *each.get("subjects", [])):
            named.pop("namespace", None)
    pod = objects[-1]["spec"]["template"]["spec"]
    (cleanup,), (done,) = pod["initContainers"], pod["containers"]
    cleanup["args"].insert(2, "--wireguard")
    cleanup["env"] = [each for each in cleanup["env"] if "valueFrom" in each]
    for container in (cleanup, done):
        container["image"] = "kubeletdnat"
        del container["imagePullPolicy"]
    return objects


def objects_by_file() -> dict[str, list[Object]]:
    chart = helm(CHART, "--set=mesh.enabled=true,vpn.enabled=true,controlPlane.events=true")
    # The component control-plane-account adds its account to these bindings.
    tokenless = helm(CHART, "--set=controlPlane.token=false")
    return {
        "bases/rbac/rbac.yaml": pick(tokenless, ROLES, "control-plane"),
        "bases/member-rbac/rbac.yaml": pick(tokenless, ROLES, "member"),
        "bases/member-rbac/boards.yaml": pick(chart, ["ValidatingAdmissionPolicy"], "replicas", "gateways"),
        "components/control-plane-account/account.yaml": pick(
            chart, ["ServiceAccount", "Secret"], "control-plane"
        ),
        "components/events/rbac.yaml": pick(chart, ROLES, "events"),
        "components/service-checks/rbac.yaml": pick(chart, ROLES, "service-checks"),
        "gateways/cluster/rbac.yaml": pick(chart, ACCOUNT, "wireguard-gateway"),
        "gateways/cluster/gateway.yaml": without_components(pick(chart, ["Deployment"], "wireguard-gateway")),
        "mesh/cluster/node-rbac.yaml": pick(chart, ACCOUNT, "node"),
        "mesh/cluster/agent.yaml": without_components(pick(chart, ["DaemonSet"], "node")),
        "mesh/uninstall/cleanup.yaml": without_hooks(
            pick(chart, ["ServiceAccount", *CLUSTER_ROLE, "DaemonSet"], "cleanup")
        ),
        "vpn/cluster/rbac.yaml": pick(chart, ACCOUNT, "gateway"),
        "vpn/cluster/gateway.yaml": without_components(pick(chart, ["Deployment"], "gateway")),
    }


def as_installed(**values: str) -> list[Object]:
    """The gateways' objects for --install-gateways, which fills in the namespace, the image and the flags."""
    # With IPv6 they have their init container.
    options = [f"--set={name}={value}" for name, value in values.items()]
    chart = helm(CHART, "--set=wireguardGo=true,nodeAccessNetworks={fd00::/64}", *options)
    policy = "ValidatingAdmissionPolicy"
    boards = pick(chart, [policy], "replicas", "gateways")
    own = pick(chart, [policy, f"{policy}Binding", *ACCOUNT, "Deployment"], "wireguard-gateway")
    for each in own:
        # So that the chart's can stay while a control plane moves from one way to the other.
        if "namespace" not in each["metadata"]:
            each["metadata"]["name"] += "-installed"
        if each["kind"] == "ClusterRoleBinding":
            each["roleRef"]["name"] += "-installed"
        if each["kind"] == f"{policy}Binding":
            each["spec"]["policyName"] += "-installed"
        each["metadata"].setdefault("labels", {})["app.kubernetes.io/managed-by"] = "kubeletdnat"
        for named in (each["metadata"], *each.get("subjects", [])):
            named.update({"namespace": "NAMESPACE"} if "namespace" in named else {})
    pod = own[-1]["spec"]["template"]["spec"]
    for container in (*pod["initContainers"], *pod["containers"]):
        kept = "KUBELETDNAT_WIREGUARD", "KUBELETDNAT_DRAIN_TIMEOUT"
        container["env"] = [each for each in container["env"] if each["name"] in kept]
        del container["image"]
    return boards + own


def installed() -> Object:
    *objects, deployment = as_installed()
    on_host = as_installed(**{"gateways.hostNetwork": "true"})[-1]
    return {"objects": objects, "podNetwork": deployment, "hostNetwork": on_host}


def filled_templates() -> dict[str, str]:
    with tempfile.TemporaryDirectory() as directory:
        chart = shutil.copytree(CHART, Path(directory, "chart"))
        shutil.copytree(TEMPLATES, chart / "ours")
        shutil.copy(TEMPLATES / "_recipe.tpl", chart / "templates")
        (chart / "templates/ours.yaml").write_text(FILL_IN)
        (texts,) = helm(chart, "--show-only=templates/ours.yaml")
    return texts


def files() -> Iterator[tuple[str, str, str]]:
    """Each one's path, source and text."""
    for path, name in COPIES.items():
        yield f"manifests/{path}", f"manifests/chart/files/{name}", (CHART / "files" / name).read_text()
    for path in FOR_THE_SEED:
        yield f"manifests/seed-chart/{path}", f"manifests/chart/{path}", (CHART / path).read_text()
    for path, objects in objects_by_file().items():
        yield f"manifests/{path}", "manifests/chart", yaml.safe_dump_all(objects, sort_keys=False)
    yield "kubeletdnat/install/gateways.json", "manifests/chart", json.dumps(installed(), indent=1) + "\n"
    for name, text in filled_templates().items():
        path = name.removesuffix(".tpl")
        yield (
            path if path.startswith("examples/") else f"manifests/{path}",
            f"manifests/templates/{name}",
            text,
        )


def write(directory: Path) -> None:
    for path, source, text in files():
        # JSON has no comments.
        header = "" if path.endswith(".json") else f"# Generated by `make manifests` from {source}.\n"
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_text(header + text)


if __name__ == "__main__":
    write(Path(sys.argv[1]) if len(sys.argv) > 1 else CHECKOUT)
