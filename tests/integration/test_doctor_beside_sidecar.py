"""`kubectl exec … -- kubeletdnat doctor`: with no arguments, the running sidecar's settings apply."""

import shutil

import pytest

from tests.integration.patient import INTERNAL, Diagnosis
from tests.lab import ACCESS_V4
from tests.lab.programs import SCRIPTS


@pytest.fixture(autouse=True)
def worker(api, topology, pod):
    topology.add_node("worker", INTERNAL)


def doctor(pod, *more, **options):
    return Diagnosis(pod.kubeletdnat("doctor", "-o", "json", *more, check=False, **options))


def test_flags_are_adopted_and_ours_win(pod, api):
    shutil.copy(api.kubeconfig(), pod.directory / "relative")
    flags = "--kubeconfig", "relative", "--node-access-network", ACCESS_V4, "--log-debug"
    pod.sidecar(*flags, "--backend", "iptables-nft", "--chain-name", "unusual").wait_ready()
    assert doctor(pod, cwd="/").finds_nothing().steps["backend"]["detail"].startswith("iptables-nft")
    doctor(pod, "--vpn-interface", "tun9").blames("masquerade", "-o tun9", "with these flags")


def test_the_controllers_flags_and_environment_are_adopted(pod, api):
    # Older processes that only look like a sidecar.
    pod.spawn("sh", "-c", "sleep 60; exit", "kubeletdnat-controller")
    pod.spawn("sh", "-c", "sleep 60; exit", "kubeletdnat-controller", "-h")
    flags = f"-kubeconfig={api.kubeconfig()}", "-node-access-network", ACCESS_V4, "-v", "2"
    pod.controller(*flags, env={"KUBELETDNAT_BACKEND": "nftables"}).wait_ready()
    assert doctor(pod).finds_nothing().steps["backend"]["detail"].startswith("nftables")


def test_the_environment_is_adopted_but_not_from_another_network(pod, api):
    settings = {"KUBECONFIG": api.kubeconfig(), "KUBELETDNAT_NODE_ACCESS_NETWORK": ACCESS_V4}
    pod.sidecar(env=settings).wait_ready()
    doctor(pod, "worker").finds_nothing()

    # It sees the sidecar's process, as on a node that runs many control planes.
    elsewhere = pod.run("unshare", "--net", SCRIPTS / "kubeletdnat", "doctor", check=False)
    assert elsewhere.returncode == 2
    assert "--node-access-network is required" in elsewhere.stderr
