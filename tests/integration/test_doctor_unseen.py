"""Faults that a handshake with a node's mapped address does not show."""

import ssl
import threading
from contextlib import suppress

import pytest

from tests.integration.patient import INTERNAL, Patient
from tests.integration.test_doctor_gateways import doctor
from tests.integration.test_gateway import put_behind_a_narrow_hop
from tests.lab import ACCESS_V6, eventually, node
from tests.lab.gateways import Gateways

INTERNAL6 = "fd00:1::11"


def test_an_mtu_black_hole_is_named_and_the_remedy_works(topology, dual):
    put_behind_a_narrow_hop(topology, "worker", [INTERNAL, INTERNAL6])
    near = Patient(topology.control_plane, *dual, nodes=())
    Patient(topology.gateway, *dual, "--role", "gateway", "--path-mtu", 0, nodes=())
    with near.host.stream(INTERNAL) as stream:
        assert not stream.echoes(100_000, timeout=0.3)
    near.doctor().blames("connect", "MTU black hole on the way to worker", "the gateway --path-mtu 1280")

    Patient(topology.gateway, *dual, "--role", "gateway", "--path-mtu", 1280, nodes=())
    with near.host.stream(INTERNAL) as stream:
        assert stream.echoes(100_000)
    near.doctor().finds_nothing()


def test_a_black_hole_between_a_replica_and_its_gateway_is_named_and_the_remedy_works(lab, api):
    world = Gateways.of(lab, api, gateways=1)
    (replica,), (gateway,), (worker,) = world.replicas, world.gateways, world.workers
    for machine in (replica, gateway):
        machine.host.ip("link set dev eth0 gso_max_segs 1")
    narrow = "type filter hook forward priority -10; udp length > 1100 drop"
    world.router.nft(f"table ip lab_narrow {{ chain passing {{ {narrow}; }}; }}\n")
    world.start()
    with replica.host.stream(worker.address) as stream:
        assert not stream.echoes(100_000, timeout=0.3)
    doctor(replica, "worker").blames("connect", "MTU black hole", "both ends --path-mtu 1080")

    for machine in (replica, gateway):
        machine.agent.kill()
    world.start("--path-mtu", 1080)
    with replica.host.stream(worker.address) as stream:
        assert stream.echoes(100_000)


@pytest.fixture
def tls_kubelet(topology, api):
    """Its certificates fill several packets."""
    identity = api.authority.issue("kubelet", hosts=[f"name-{number}.lab.example" for number in range(100)])
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(identity.certificate, identity.key)

    def greet(connection):
        with suppress(OSError), connection:
            tls.wrap_socket(connection, server_side=True).close()

    def serve():
        with suppress(OSError):
            while True:
                threading.Thread(target=greet, args=[listener.accept()[0]], daemon=True).start()

    with topology.nodes.socket() as listener:
        listener.bind(("0.0.0.0", 10251))
        listener.listen()
        threading.Thread(target=serve, daemon=True).start()
        yield node("worker", INTERNAL, port=10251)
        listener.shutdown(2)


def test_a_black_hole_for_downloads_alone_is_named(topology, tls_kubelet):
    near = Patient(topology.control_plane, nodes=[tls_kubelet])
    Patient(topology.gateway, "--role", "gateway", nodes=[tls_kubelet])
    topology.nodes.ip("link set dev eth0 gso_max_segs 1")
    near.doctor().finds_nothing()
    chain = "type filter hook postrouting priority 0; tcp sport 10251 meta length > 1100 drop"
    topology.nodes.nft(f"table ip lab_narrow {{ chain leaving {{ {chain}; }}; }}\n")
    near.doctor().blames("connect", "packets of 1100 bytes pass", "--path-mtu 1100")


def test_a_first_address_of_a_family_that_we_do_not_map_is_named(topology, pod, api, flags):
    topology.add_node("worker", [INTERNAL6, INTERNAL])
    sidecar = pod.sidecar(*flags).wait_ready()
    near = Patient(pod, *flags, nodes=(), programmed=False)
    assert (pod.ask(INTERNAL), pod.ask(INTERNAL6)) == ("worker", None)
    near.doctor().blames("node", f"dials {INTERNAL6}, and there is no IPv6 access network", "--node-ip")
    assert f"unmapped-first: an API server that prefers an InternalIP dials {INTERNAL6}" in near.status()
    assert "0 of 1 node programmed" in near.status()
    assert sidecar.metrics().value("kubeletdnat_nodes", state="unmapped-first") == 1
    assert near.doctor("--node-access-network", ACCESS_V6).steps["node"]["state"] == "ok"

    api.set_addresses("worker", [INTERNAL, INTERNAL6], "2001:db8::11")
    eventually(lambda: sidecar.metrics().value("kubeletdnat_nodes", state="programmed"), equals=1)
    near.doctor().warns("node", "an API server that prefers an ExternalIP dials 2001:db8::11")
    assert "1 of 1 node programmed" in near.status()
