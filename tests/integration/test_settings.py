"""Ordinary settings, and ordinary mistakes in them."""

import json

import pytest

from tests.integration.files import from_file
from tests.integration.patient import Diagnosis, Patient
from tests.lab import LAYOUTS
from tests.lab.gateways import PODS, Gateways

PRIVATE = ["10.96.0.20", "172.20.0.1", "192.168.1.1", "100.64.0.1", "10.254.1.11"]
ROUTED = "10.50.0.1"


@pytest.mark.parametrize("backend", LAYOUTS)
def test_private_reaches_every_private_range_and_leaves_other_flags_their_networks(topology, backend):
    pod = topology.control_plane
    topology.serve("worker", "10.1.1.11")
    topology.let_through("10.50.0.0/16")
    flags = ["--remote-network", "private,10.96.0.0/12", "--route", "10.50.0.0/16", "--backend", backend]
    gateway, patient = Patient(topology.gateway, *flags, "--role", "gateway"), Patient(pod, *flags)

    # The last is also an access address, which the hosted cluster may well use for a pod.
    assert [pod.ask(address, timeout=5) for address in PRIVATE] == PRIVATE
    assert pod.ask("192.0.2.101", timeout=5) == "worker"
    with pod.stream(ROUTED, timeout=5):
        assert "250.50.0.1" not in pod.sh(f"conntrack -L -d {ROUTED} 2>/dev/null")
    for end in (patient, gateway):
        end.doctor().finds_nothing()
        remote = json.loads(end.status("-o", "json"))["remoteNetworks"]
        assert [each["programmed"] for each in remote] == [True] * 5


class PrivateGateways(Gateways):
    def flags(self, role):
        return [*super().flags(role), "--remote-network", "private"]


def test_private_holds_the_member_network_the_pods_and_the_replica_itself(lab, api):
    world = PrivateGateways(lab, api, (4, 6), remote=False)
    world.common_flags = ["--member-network", "10.200.0.0/24"]
    worker, replica = world.add_worker("worker"), world.add_replica()
    world.add_gateway()
    world.start()

    worker.listeners.listen(443)
    worker.host.ip(f"address add {replica.address} dev lo")
    world.router.ip(f"route add {replica.address} via {worker.address}")
    assert [replica.host.ask(each, 443, 5) for each in (*worker.addresses, replica.address)] == ["worker"] * 3
    result = replica.host.kubeletdnat("doctor", *replica.flags, "-o", "json", check=False)
    Diagnosis(result).finds_nothing()
    assert set(PODS) <= replica.allowed()[world.gateways[0].key]


LINKS = {
    "KUBELETDNAT_WIREGUARD_PORT": "udp://10.96.0.9:7838",
    "KUBELETDNAT_WIREGUARD_SERVICE_HOST": "10.96.0.9",
}
MISSPELT = {"KUBELETDNAT_REMOTE_NETWORKS": "10.96.0.0/12", **LINKS}
ADVICE = "KUBELETDNAT_REMOTE_NETWORKS is unknown, and is ignored; did you mean KUBELETDNAT_REMOTE_NETWORK?"


def test_every_command_names_a_misspelt_variable_and_no_service_link(pod, flags):
    for command in ("render", "plan", "reconcile", "status", "doctor", "cleanup"):
        result = pod.kubeletdnat(command, *from_file(pod), env=MISSPELT)
        assert (result.stderr.count(ADVICE), "WIREGUARD" in result.stderr) == (1, False), command
    sidecar = pod.sidecar(*flags, env=MISSPELT).wait_ready()
    assert [record["msg"] for record in sidecar.logs(level="warning")] == [ADVICE]
    assert ADVICE in pod.kubeletdnat("status").stderr


@pytest.mark.parametrize("endpoint", ["0.0.0.0:7838", "10.254.0.9"])
def test_an_endpoint_that_no_gateway_could_call_is_refused_before_anything_is_made(host, flags, endpoint):
    result = host.kubeletdnat(
        "reconcile", *flags, "--wireguard", "--endpoint", endpoint, check=False, timeout=20
    )
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert result.stderr.startswith("kubeletdnat: --endpoint")
    assert "clusternet" not in host.ip("link show")
