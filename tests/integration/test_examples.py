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
SEED_API = "10.96.0.1"
# What each platform's pod dials in the seed, at addresses that the hosted cluster has too.
SEED_DESTINATIONS = {
    "kamaji": [(None, 5432)],
    "k0smotron": [(None, 30443), (None, 6222)],
    "vcluster": [(f"{SEED_API}/32", None), (None, 2380)],
}


@dataclass
class Recipe:
    name: str
    # The pod's own, from the platform, and those that the recipe adds.
    labels: dict
    container: dict
    init_container: dict
    volumes: list
    service: dict

    @property
    def environment(self):
        """As the kubelet expands it."""
        return {
            entry["name"]: entry["value"].replace("$(KUBERNETES_SERVICE_HOST)", SEED_API)
            for entry in self.container["env"]
        }


def kamaji(service, plane):
    deployment = plane["spec"]["controlPlane"]["deployment"]
    labels = {"kamaji.clastix.io/name": plane["metadata"]["name"]}
    labels |= deployment["podAdditionalMetadata"]["labels"]
    (container,) = deployment["additionalContainers"]
    return (
        labels,
        container,
        *deployment["additionalInitContainers"],
        deployment["additionalVolumes"],
        service,
    )


def k0smotron(service, cluster):
    (patch,) = (entry["patch"] for entry in cluster["spec"]["patches"])
    template = {
        "metadata": {"labels": {"app": "k0smotron", "cluster": cluster["metadata"]["name"]}},
        "spec": {
            "containers": [{"name": "controller"}],
            "initContainers": [{"name": "certs-init"}],
            "volumes": [],
        },
    }
    bare = {"apiVersion": "apps/v1", "kind": "StatefulSet", "spec": {"template": template}}
    command = [find("kubectl"), "patch", "--local", "--filename=-", "--output=json"]
    command += ["--type", patch["type"], "--patch", patch["content"]]
    patched = subprocess.check_output(command, input=json.dumps(bare), text=True, timeout=60)
    template = json.loads(patched)["spec"]["template"]
    # k0smotron looks for k0s in the first container.
    _, container = template["spec"]["containers"]
    _, init_container = template["spec"]["initContainers"]
    return template["metadata"]["labels"], container, init_container, template["spec"]["volumes"], service


def vcluster(values):
    pods = values["controlPlane"]["statefulSet"]
    labels = {"app": "vcluster", "release": "hosted"} | pods["pods"]["labels"]
    (container,) = pods["sidecarContainers"]
    template = values["experimental"]["deploy"]["host"]["manifestsTemplate"]
    service = yaml.safe_load(template.replace("{{ .Release.Name }}", "hosted"))
    return labels, container, *pods["initContainers"], pods["persistence"]["addVolumes"], service


@cache
def read(platform):
    documents = yaml.safe_load_all((EXAMPLES / f"{platform.__name__}.yaml").read_text())
    return Recipe(platform.__name__, *platform(*documents))


@pytest.fixture(params=[kamaji, k0smotron, vcluster])
def recipe(request):
    return read(request.param)


def by_name(entries):
    return {entry["name"]: entry for entry in entries}


def comparable(container):
    """All but the settings and the port's number, which differ by platform."""
    same = {key: value for key, value in container.items() if key not in ("env", "envFrom")}
    return same | {
        "ports": set(by_name(same.get("ports", []))),
        "volumeMounts": by_name(same["volumeMounts"]),
    }


def test_the_sidecar_is_that_of_the_manifests(recipe):
    objects = build("gateways/control-plane")
    (deployment,) = of_kind(objects, "Deployment")
    pod = deployment["spec"]["template"]["spec"]
    container = by_name(pod["containers"])["kubeletdnat"]
    assert comparable(recipe.container) == comparable(container)
    assert [comparable(recipe.init_container)] == [comparable(each) for each in pod["initContainers"]]
    assert recipe.init_container["env"] == recipe.container["env"]

    volumes = by_name(pod["volumes"])
    assert by_name(recipe.volumes) == {name: volumes[name] for name in by_name(container["volumeMounts"])}

    _, shipped = manifests.settings(objects)
    for flag in ("WIREGUARD", "MEMBER_NAMESPACE", "READY_TIMEOUT", "NODE_ACCESS_NETWORK", "PROBE_PERIOD"):
        assert recipe.environment[f"KUBELETDNAT_{flag}"] == shipped[f"KUBELETDNAT_{flag}"]


def test_the_pod_monitor_and_the_probes_find_the_sidecar(recipe):
    (monitor,) = of_kind(build("monitoring"), "PodMonitor")
    assert monitor["spec"]["selector"]["matchLabels"].items() <= recipe.labels.items()

    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    port = by_name(recipe.container["ports"])[endpoint["port"]]["containerPort"]
    assert recipe.environment.get("KUBELETDNAT_METRICS_ADDRESS", ":8090") == f":{port}"


def test_the_product_accepts_the_settings(recipe, host):
    arguments = ["render", "--format=json", "--nodes", EXAMPLES / "nodes.yaml"]
    result = host.kubeletdnat(*arguments, env=recipe.environment)
    assert result.stderr == ""

    state = json.loads(result.stdout)
    assert state["interface"] == "clusternet"
    assert {translation["to"] for translation in state["translations"]} == {"10.254.1.11"}
    assert len(state["remoteNetworks"]) == 3
    kept = {(entry["network"], entry["port"]) for entry in state["keptLocal"]}
    assert kept.issuperset(SEED_DESTINATIONS[recipe.name])


def test_the_pod_and_the_service_pass_a_strict_dry_run(recipe, api):
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": recipe.name, "labels": recipe.labels},
        "spec": {
            "containers": [recipe.container],
            "initContainers": [recipe.init_container],
            "volumes": recipe.volumes,
        },
    }
    dry_run = ["apply", "--server-side", "--dry-run=server", "--validate=strict", "--warnings-as-errors"]

    result = manifests.kubectl(api, [pod, recipe.service], *dry_run)
    assert result.stdout.count("(server dry run)") == 2


def test_the_service_leads_from_the_endpoint_to_each_replica(recipe):
    spec = recipe.service["spec"]
    (port,) = spec["ports"]
    assert port["protocol"] == "UDP"
    assert recipe.environment["KUBELETDNAT_ENDPOINT"].endswith(f":{port['port']}")
    assert port.get("targetPort", port["port"]) == DEFAULT_PORT
    assert spec["selector"].items() <= recipe.labels.items()
    assert (spec["publishNotReadyAddresses"], spec["sessionAffinity"]) == (True, "None")
