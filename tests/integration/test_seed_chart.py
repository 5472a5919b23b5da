"""The seed's chart is valid with each kind of balancer, and gives a router no more than it needs."""

import subprocess

import pytest
import yaml

from kubeletdnat import __version__
from tests.lab import manifests
from tests.lab.manifests import MANIFESTS, build, of_kind
from tests.lab.programs import find
from tests.lab.routed import READ_PODS

CHART = MANIFESTS / "seed-chart"


def helm(values):
    command = [find("helm"), "template", "any", CHART, "--namespace=default", f"--set={values}"]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def render(values=""):
    result = helm(values)
    assert (result.returncode, result.stderr) == (0, "")
    return list(filter(None, yaml.safe_load_all(result.stdout)))


def spec(objects, kind):
    (found,) = of_kind(objects, kind)
    return found["spec"]


@pytest.mark.parametrize(
    ("values", "policy", "ports"),
    [
        ("service.loadBalancerIP=192.0.2.2", "Local", [("UDP", 7838, None)]),
        ("service.tcpHealthCheck=true,service.port=443", "Local", [("UDP", 443, None), ("TCP", 7839, None)]),
        ("service.type=NodePort,service.loadBalancerClass=a.example/b", "Cluster", [("UDP", 7838, 30838)]),
    ],
)
def test_each_service_passes_a_strict_dry_run(api, values, policy, ports):
    objects = render(values)
    service = spec(objects, "Service")
    assert [(each["protocol"], each["port"], each.get("nodePort")) for each in service["ports"]] == ports
    assert service["externalTrafficPolicy"] == policy
    dry_run = "apply", "--server-side", "--dry-run=server", "--validate=strict", "--warnings-as-errors"
    assert manifests.kubectl(api, objects, *dry_run).stdout.count("(server dry run)") == len(objects) == 7


def test_a_router_only_reads_pods_and_is_privileged_only_for_ipv6():
    objects = render()
    assert [role["rules"] for role in of_kind(objects, "ClusterRole", "Role")] == [READ_PODS]
    template = spec(objects, "Deployment")["template"]
    (container,) = template["spec"]["containers"]
    assert container["image"].endswith(f":{__version__}")
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["NET_ADMIN"]}
    for selector in (
        spec(objects, "Service")["selector"],
        spec(objects, "PodDisruptionBudget")["selector"]["matchLabels"],
        spec(objects, "NetworkPolicy")["podSelector"]["matchLabels"],
        spec(build("monitoring"), "PodMonitor")["selector"]["matchLabels"],
    ):
        assert selector.items() <= template["metadata"]["labels"].items()
    assert "privileged" not in str(objects)
    assert "privileged" in str(render("service.ipFamilies={IPv4,IPv6}"))


@pytest.mark.parametrize("kind", ["PodMonitor", "PrometheusRule"])
def test_its_monitoring_is_that_of_the_manifests(kind):
    assert spec(render("monitoring.enabled=true"), kind) == spec(build("monitoring"), kind)


@pytest.mark.parametrize("values", ["service.type=ClusterIP", "service.port=70000", "replica=3"])
def test_a_bad_value_is_named(values):
    result = helm(values)
    assert (result.returncode, values.split("=")[0].split(".")[-1] in result.stderr) == (1, True)
