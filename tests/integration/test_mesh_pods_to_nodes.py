"""A pod dials another node's own address, as metrics-server does."""

import sys

import pytest

from tests.lab import BACKENDS, Lab, eventually, node
from tests.lab.mesh import Mesh

SERVICE = "10.96.0.10"


@pytest.fixture(scope="module")
def mesh(shared_api):
    """A node on each backend, and enough other Nodes for a tree of chains."""
    shared_api.reset()
    shared_api.add_nodes(node(f"absent-{number}", f"10.9.{number}.1") for number in range(8))
    with Lab() as lab:
        mesh = Mesh(lab, shared_api, families=(4, 6))
        for backend in BACKENDS:
            mesh.add_worker(backend).extra_flags += ["--backend", backend]
        mesh.start("--max-chain-rules", "4", "--resync-period", "2s")
        yield mesh


@pytest.fixture(params=range(len(BACKENDS)), ids=BACKENDS)
def pair(mesh, request):
    return mesh.workers[request.param], mesh.workers[request.param - 1]


def source_seen(caller, to):
    return answer.source if (answer := caller.pod.call(to)) else None


def iptables(worker, rule):
    """As another program would write it, with the same tools as we do where we use any."""
    tool = "iptables-nft" if worker.name == "nftables" else worker.name
    worker.host.run(tool, "-w", "-t", "nat", *rule.split())


def test_a_pod_reaches_another_node_directly_and_through_a_service_and_pods_still_see_its_address(pair):
    caller, called = pair
    for own, to in zip(caller.addresses, called.addresses, strict=True):
        answer = caller.pod.call(to, timeout=5)
        assert answer
        assert (answer.name, answer.source) == (called.name, own)
    iptables(caller, f"-A PREROUTING -d {SERVICE} -j DNAT --to-destination {called.address}")
    assert caller.pod.ask(SERVICE, timeout=5) == called.name
    assert [source_seen(caller, to) for to in called.pod_addresses] == caller.pod_addresses


def test_a_pod_keeps_its_address_towards_a_machine_unless_that_is_a_node(mesh):
    server, address = mesh.lab.host("server"), "198.51.100.200"
    mesh.internet.plug(server, 200)
    mesh.lab.listeners(server, "server")
    for worker in mesh.workers:
        server.ip(f"route add {worker.pod_cidrs[0]} via {worker.address}")

    def sources():
        return [source_seen(worker, address) for worker in mesh.workers]

    pods = [worker.pod_address for worker in mesh.workers]
    eventually(sources, equals=pods)
    mesh.api.add_node("server", external=address)
    eventually(sources, equals=[worker.address for worker in mesh.workers])
    mesh.api.delete_node("server")
    eventually(sources, equals=pods)
    assert [worker.agent.metrics()["kubeletdnat_drift_repairs_total"] for worker in mesh.workers] == [0] * 3
    assert [worker.agent.metrics()["kubeletdnat_rules"] for worker in mesh.workers] == [2] * 3


def test_a_rule_that_another_program_adds_later_wins(pair):
    caller, called = pair
    chosen = caller.address.replace(".100.", ".100.1")
    caller.host.ip(f"address add {chosen}/24 dev eth0")
    snat = f"POSTROUTING -d {called.address} -p tcp -j SNAT --to-source {chosen}"
    iptables(caller, f"-A {snat}")
    eventually(lambda: source_seen(caller, called.address), equals=chosen)
    iptables(caller, f"-D {snat}")

    if caller.name != "nftables":  # there an accept ends only its own chain
        iptables(caller, f"-A POSTROUTING -d {called.address} -p tcp -j ACCEPT")
        eventually(lambda: source_seen(caller, called.address), equals=None)
        iptables(caller, f"-D POSTROUTING -d {called.address} -p tcp -j ACCEPT")
    assert caller.agent.metrics()["kubeletdnat_drift_repairs_total"] == 0


def test_a_nodes_address_that_somebody_removes_is_reported_and_restored(pair):
    caller, called = pair
    with caller.agent.paused():
        if caller.name == "nftables":
            caller.host.nft(f"delete element inet kubeletdnat nodes4 {{ {called.address} }}")
        else:
            saved = caller.host.run(f"{caller.name}-save", "-t", "nat").stdout.splitlines()
            (rule,) = (line for line in saved if line.endswith(f"{called.address}/32 -j MASQUERADE"))
            iptables(caller, rule.replace("-A", "-D", 1))
        assert source_seen(caller, called.address) is None
        doctor = caller.host.kubeletdnat(
            "doctor", *caller.flags, "--max-chain-rules", 4, called.name, check=False
        )
        assert (doctor.returncode, "the kernel lacks" in doctor.stdout) == (1, True), doctor.stdout
    eventually(lambda: source_seen(caller, called.address), equals=caller.address)


def test_thousands_of_addresses_load_and_change_in_a_user_namespace(host, backend):
    script = f"""
from ipaddress import ip_address, ip_network
from chains.choice import every_backend
from chains.ruleset import NodeFrame

frame = NodeFrame("chain", "mesh0", (4,), pod_networks=(ip_network("10.244.0.0/16"),))
for first in ("10.1.0.1", "10.1.4.1"):
    (backend,) = (each for each in every_backend(frame, 512) if each.name == "{backend}")
    nodes = [ip_address(first) + number for number in range(2000)]
    assert backend.replace({{}}, nodes)
    assert not backend.compare({{}}, nodes)
assert backend.remove() and not backend.holds_rules()
"""
    host.run("unshare", "--map-root-user", "--net", sys.executable, "-c", script)
