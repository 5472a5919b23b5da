"""The platforms' recipes hold the sidecar of the manifests, with settings and objects that are valid.

No platform runs here, so nothing checks the fields that are a platform's own.
"""

import json
import subprocess
from dataclasses import dataclass
from functools import cache

import pytest
import yaml

from kubeletdnat.plan.topology import DEFAULT_PORT
from tests.lab import manifests
from tests.lab.manifests import build, of_kind
from tests.lab.programs import CHECKOUT, find

EXAMPLES = CHECKOUT / "examples"
TENANT = "my-tenant"


@dataclass
class Recipe:
    # The pod's own, from the platform, and those that the recipe adds.
    labels: dict
    container: dict
    volumes: list
    api_flags: list
    api_mounts: list

    @property
    def environment(self):
        return {entry["name"]: entry["value"] for entry in self.container["env"]}


def kamaji(plane):
    pods = plane["spec"]["controlPlane"]["deployment"]
    labels = {"kamaji.clastix.io/name": TENANT} | pods["podAdditionalMetadata"]["labels"]
    api = pods["extraArgs"]["apiServer"], pods["additionalVolumeMounts"]["apiServer"]
    return Recipe(labels, *pods["additionalInitContainers"], pods["additionalVolumes"], *api)


def kamaji_cluster_api(plane):
    pods, server = plane["spec"]["deployment"], plane["spec"]["apiServer"]
    labels = {"kamaji.clastix.io/name": TENANT} | pods["podAdditionalMetadata"]["labels"]
    api = server["extraArgs"], server["extraVolumeMounts"]
    return Recipe(labels, *pods["extraInitContainers"], pods["extraVolumes"], *api)


def k0smotron(cluster):
    (patch,) = (entry["patch"] for entry in cluster["spec"]["patches"])
    template = {
        "metadata": {"labels": {"app": "k0smotron", "cluster": TENANT}},
        "spec": {
            "containers": [{"name": "controller", "volumeMounts": []}],
            "initContainers": [{"name": "certs-init"}],
            "volumes": [],
        },
    }
    bare = {"apiVersion": "apps/v1", "kind": "StatefulSet", "spec": {"template": template}}
    command = [find("kubectl"), "patch", "--local", "--filename=-", "--output=json"]
    command += ["--type", patch["type"], "--patch", patch["content"]]
    patched = subprocess.check_output(command, input=json.dumps(bare), text=True, timeout=60)
    template = json.loads(patched)["spec"]["template"]
    (k0s,), (_, container) = template["spec"]["containers"], template["spec"]["initContainers"]
    flags = [f"--{k}={v}" for k, v in cluster["spec"]["k0sConfig"]["spec"]["api"]["extraArgs"].items()]
    labels, volumes = template["metadata"]["labels"], template["spec"]["volumes"]
    return Recipe(labels, container, volumes, flags, k0s["volumeMounts"])


def vcluster(values):
    pods, server = values["controlPlane"]["statefulSet"], values["controlPlane"]["distro"]["k8s"]["apiServer"]
    labels = {"app": "vcluster", "release": TENANT} | pods["pods"]["labels"]
    api = server["extraArgs"], pods["persistence"]["addVolumeMounts"]
    return Recipe(labels, *pods["initContainers"], pods["persistence"]["addVolumes"], *api)


@cache
def read(platform):
    name = platform.__name__.replace("_", "-")
    return platform(*yaml.safe_load_all((EXAMPLES / f"{name}.yaml").read_text()))


@pytest.fixture(params=[kamaji, kamaji_cluster_api, k0smotron, vcluster])
def recipe(request):
    return read(request.param)


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """The pod of getting started."""
    (plane,) = of_kind(build("bases/apiserver"), "Deployment")
    own = manifests.with_workload(tmp_path_factory.mktemp("own"), plane, {"KUBELETDNAT_MTU": "0"}, "egress")
    return of_kind(build(own), "Deployment")[0]["spec"]["template"]["spec"]


def by_name(entries):
    return {entry["name"]: entry for entry in entries}


def comparable(container):
    """All but the settings and the port's number, which differ by platform."""
    same = {key: value for key, value in container.items() if key not in ("image", "env", "envFrom")}
    return same | {
        "ports": set(by_name(same.get("ports", []))),
        "volumeMounts": by_name(same["volumeMounts"]),
    }


def test_the_sidecar_and_the_api_servers_selector_are_those_of_getting_started(recipe, shipped):
    (container,), (server,) = shipped["initContainers"], shipped["containers"]
    assert comparable(recipe.container) == comparable(container)
    assert by_name(recipe.volumes).keys() == by_name(container["volumeMounts"]).keys()
    assert recipe.api_flags == server["command"][-1:]
    assert recipe.api_mounts == server["volumeMounts"][-1:]
    assert recipe.environment["KUBELETDNAT_INSTALL_GATEWAYS"] == recipe.container["image"]
    assert recipe.environment.keys() >= by_name(container["env"]).keys()


def test_the_pod_monitor_and_the_probes_find_the_sidecar(recipe):
    (monitor,) = of_kind(build("monitoring"), "PodMonitor")
    assert monitor["spec"]["selector"]["matchLabels"].items() <= recipe.labels.items()

    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    port = by_name(recipe.container["ports"])[endpoint["port"]]["containerPort"]
    assert recipe.environment.get("KUBELETDNAT_METRICS_ADDRESS", ":8090") == f":{port}"


def test_the_product_accepts_the_settings_which_name_no_network(recipe, host):
    arguments = ["render", "--format=json", "--nodes", EXAMPLES / "nodes.yaml", recipe.container["args"][-1]]
    result = host.kubeletdnat(*arguments, env=recipe.environment)
    assert result.stderr == ""

    state = json.loads(result.stdout)
    assert state["interface"] == "clusternet"
    assert [node["accessAddresses"] for node in state["nodes"]] == [["243.1.1.11"]]
    assert (len(state["remoteNetworks"]), state["keptLocal"]) == (4, [])
    assert not [name for name in recipe.environment if "NETWORK" in name or "CIDR" in name]


def test_the_pod_and_the_service_pass_a_strict_dry_run(recipe, api):
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": TENANT, "labels": recipe.labels},
        "spec": {
            "containers": [{"name": "a", "image": "a", "volumeMounts": recipe.api_mounts}],
            "initContainers": [recipe.container],
            "volumes": recipe.volumes,
        },
    }
    dry_run = ["apply", "--server-side", "--dry-run=server", "--validate=strict", "--warnings-as-errors"]

    result = manifests.kubectl(api, [pod, own_service()], *dry_run)
    assert result.stdout.count("(server dry run)") == 2


def own_service():
    return yaml.safe_load((EXAMPLES / "own-service.yaml").read_text())


def test_a_tenants_own_service_leads_to_each_replica():
    recipe, spec = read(kamaji), own_service()["spec"]
    (port,) = spec["ports"]
    assert port["protocol"] == "UDP"
    assert recipe.environment["KUBELETDNAT_ENDPOINT"].endswith(f":{port['port']}")
    assert port.get("targetPort", port["port"]) == DEFAULT_PORT
    assert spec["selector"].items() <= recipe.labels.items()
    assert (spec["publishNotReadyAddresses"], spec["sessionAffinity"]) == (True, "None")
