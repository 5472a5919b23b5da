"""The shipped manifests, as kustomize builds them."""

import json
import shutil
import subprocess
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

import yaml

from .apiserver import ApiServer
from .nodes import Object
from .programs import CHECKOUT, LabError, find

MANIFESTS = CHECKOUT / "manifests"
NAMESPACE = "kubeletdnat"


def build(path: str | Path) -> list[Object]:
    """A relative path is one below manifests/."""
    return list(yaml.safe_load_all(_build(MANIFESTS / path)))


@cache
def _build(path: Path) -> str:
    result = subprocess.run([find("kustomize"), "build", path], capture_output=True, text=True, timeout=60)
    if result.returncode != 0 or result.stderr:
        raise LabError(f"kustomize build {path}: {result.stderr}")
    return result.stdout


def edited(directory: Path, part: str, values: Mapping[str, str], components: Iterable[str] = ()) -> Path:
    """A copy of one part, with other values and the lab's images, as a user would edit it."""
    shutil.copytree(MANIFESTS, directory)
    path = directory / part / "kustomization.yaml"
    document = yaml.safe_load(path.read_text())
    document["components"] += [f"../../components/{name}" for name in components]
    for image in document["images"]:
        image.update(newName=f"localhost/{image['name']}", newTag="lab")
    for generator in document["configMapGenerator"]:
        ours = generator["name"] == "kubeletdnat"
        literals = dict(literal.split("=", 1) for literal in generator["literals"])
        literals |= {name: value for name, value in values.items() if name.startswith("KUBELETDNAT_") == ours}
        generator["literals"] = [f"{name}={value}" for name, value in literals.items()]
    path.write_text(yaml.safe_dump(document))
    return path.parent


def with_workload(directory: Path, workload: Object, values: Mapping[str, str], *components: str) -> Path:
    """A user's own kustomization: their workload, and some of our components."""
    shutil.copytree(MANIFESTS / "components", directory / "components")
    (directory / "workload.json").write_text(json.dumps(workload))
    literals = [f"{name}={value}" for name, value in values.items()]
    document = {
        "resources": ["workload.json"],
        "components": [f"components/{name}" for name in components],
        "namespace": "default",
        "images": [{"name": "kubeletdnat", "newName": "localhost/kubeletdnat", "newTag": "lab"}],
        "configMapGenerator": [{"name": "kubeletdnat", "literals": literals}],
    }
    (directory / "kustomization.yaml").write_text(yaml.safe_dump(document))
    return directory


def of_kind(objects: Iterable[Object], *kinds: str) -> list[Object]:
    return [thing for thing in objects if thing["kind"] in kinds]


def kubectl(api: ApiServer, objects: Iterable[Object], *args: str, check: bool = True):
    """Runs a kubectl command on these objects."""
    document = json.dumps({"apiVersion": "v1", "kind": "List", "items": list(objects)})
    return api.kubectl(*args, "--filename=-", input=document, check=check, timeout=120)


def settings(objects: list[Object]) -> tuple[list[str], dict[str, str]]:
    """The flags and the environment that a part gives `kubeletdnat run`, to run it outside a pod."""
    (workload,) = of_kind(objects, "Deployment", "DaemonSet")
    containers = workload["spec"]["template"]["spec"]["containers"]
    (container,) = (container for container in containers if container["name"] == "kubeletdnat")
    name = container["envFrom"][0]["configMapRef"]["name"]
    (values,) = (
        thing["data"] for thing in of_kind(objects, "ConfigMap") if thing["metadata"]["name"] == name
    )
    literal = {entry["name"]: entry["value"] for entry in container.get("env", []) if "value" in entry}
    return container["args"][1:], values | literal
