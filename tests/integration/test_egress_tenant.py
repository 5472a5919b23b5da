"""A real API server whose egress selector is ours, and a tenant who is admin of its own cluster.

The tests are one story, in order: each begins where the last one ended.
"""

import os
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest

from tests.lab import ApiError, Lab, eventually
from tests.lab.addresses import API_SERVER
from tests.lab.egress import SELECTOR, EgressSocket
from tests.lab.hosted import HostedCluster, addresses, web
from tests.lab.hosted.probes import BACKEND, PROBES
from tests.lab.konnectivity import Konnectivity, StandIn
from tests.lab.listeners import Stream
from tests.lab.mesh import INTERFACE, RIGHTS
from tests.lab.oidc import Issuer
from tests.lab.webhooks import VALIDATING, CatchAll, WebhookServer

pytestmark = [pytest.mark.kubelet, pytest.mark.timeout(900)]

DEFAULT = "/api/v1/namespaces/default"
SEED_POD, WEBHOOK_PORT, ISSUER_PORT, OWN_PORTS = "10.244.0.3", 8443, 8444, range(20000, 21000)
OWN_ETCD_PORT = 2479
EVERYTHING = {*PROBES, "exec"}
# All that the pod sends into the seed, or to itself, but what is its own business.
COUNTING = f"""
table inet lab_forged {{
    counter forged {{ }}
    chain leaving {{
        type filter hook postrouting priority filter
        oifname != {{ "eth0", "lo" }} accept
        meta l4proto {{ icmp, icmpv6 }} accept
        udp sport 7838 accept
        tcp flags & (syn | ack) != syn accept
        tcp sport {OWN_PORTS[0]}-{OWN_PORTS[-1]} accept
        tcp dport {{ {WEBHOOK_PORT}, {ISSUER_PORT}, {OWN_ETCD_PORT} }} accept
        oifname "lo" tcp dport 6443 accept
        counter name forged
    }}
}}
"""


class World(HostedCluster):
    """Nobody names a network."""

    def __init__(self, lab):
        super().__init__(lab, tunnel=None)
        self.endpoint, self.egress = self.open_udp_port(), EgressSocket(self.control_plane)
        self.issuer = Issuer(self.api, self.seed.services, SEED_POD, ISSUER_PORT)
        self.webhook = WebhookServer(self.api, self.seed.services, [SEED_POD], WEBHOOK_PORT)
        lab.defer(lambda: (self.issuer.close(), self.webhook.close()))
        # The API server's own dials of etcd get a port that no forgery has, so that they can be told apart.
        self.seed.node.nft(f"add rule ip lab services tcp dport {OWN_ETCD_PORT} dnat to {SEED_POD}:2379\n")
        self.api.flags[0] = f"--etcd-servers=http://{addresses.ETCD_SERVICE[0]}:{OWN_ETCD_PORT}"
        self.api.flags += self.issuer.flags
        self._own_ports = iter(OWN_PORTS)

    def start_sidecar(self):
        own = ["--wireguard", "--endpoint", self.endpoint, "--kubeconfig", self.api.admin_kubeconfig]
        self.sidecar = self.control_plane.sidecar(*own, *self.egress.flags)

    def start_other_proxy(self):
        """Set KONNECTIVITY to a folder with proxy-server and proxy-agent, to try the real one."""
        if folder := os.environ.get("KONNECTIVITY"):
            return Konnectivity(
                Path(folder), self.control_plane, self.gateway, API_SERVER, self.api.authority
            )
        return StandIn(self.control_plane, self.gateway)

    def what_works(self):
        said = self.api.kubectl("exec", BACKEND, "--", "hostname", check=False).stdout
        return self.working() | ({"exec"} if said.strip() == BACKEND else set())

    def diagnosis(self):
        return self.control_plane.kubeletdnat("doctor", check=False).stdout

    def own_dials_that_fail(self):
        connection = self.control_plane.socket()
        connection.bind(("", next(self._own_ports)))
        connection.settimeout(5)
        connection.connect(addresses.DATABASE_SERVICE)
        calls = len(self.webhook.requests)
        self.api.request("POST", f"{DEFAULT}/secrets?dryRun=All", {"metadata": {"name": "a"}})
        with Stream(connection) as database:
            works = {
                "database": database.answer.name == "database",
                "issuer": self.issuer.signs_a_user_in(),
                "webhook": len(self.webhook.requests) > calls,
            }
        return [name for name in works if not works[name]]

    def forged_packets(self):
        listing = self.control_plane.nft("list counter inet lab_forged forged\n")
        return int(re.search(r"packets (\d+)", listing)[1])


@pytest.fixture(scope="module")
def world():
    with Lab() as lab:
        yield World(lab)


class Forgeries:
    """Objects that name the seed's addresses, and the requests that make the API server dial them."""

    def __init__(self, world, seed):
        self.world, rng = world, random.Random(seed)
        services = addresses.DNS_SERVICE, addresses.ETCD_SERVICE, addresses.DATABASE_SERVICE
        places = [*services, addresses.API_SERVICE, (SEED_POD, 2379), (addresses.SHARED_POD, web.HTTP_PORT)]
        places += [(own, 8090) for own in (addresses.CONTROL_PLANE_POD, "127.0.0.1", "0.0.0.0", API_SERVER)]
        places += [(f"::ffff:{address}", port) for address, port in places]
        places += [(name, 2379) for name in (addresses.ETCD_NAME, "localhost", "::1", "fe80::1", "0xa600014")]
        for start in (
            "10.244",
            "10.96",
            "169.254",
            "127.0",
            "198.19",
            "203.0",
            "243.0",
            "250.244",
            "244.244",
        ):
            address = f"{start}.{rng.randrange(3)}.{rng.randrange(1, 255)}"
            places.append((address, rng.choice([53, 2379, 5432, 8090, 10250])))
        self.places, self.paths = places, []
        for number, (address, port) in enumerate(places):
            for forge in (self._pod, self._node, self._endpoint):
                with suppress(ApiError):  # Kubernetes itself refuses some
                    self.paths.append(forge(f"forged-{number}", address, port))

    def _pod(self, name, address, port):
        self._make_pod(name)
        status = {"podIP": address, "podIPs": [{"ip": address}]}
        self.world.api.request("PATCH", f"{DEFAULT}/pods/{name}/status", {"status": status})
        return f"{DEFAULT}/pods/{name}:{port}/proxy/"

    def _node(self, name, address, port):
        self.world.api.add_node(name, address, port=port)
        return f"{DEFAULT}/pods/{name}/log"

    def _endpoint(self, name, address, port):
        api, ports = self.world.api, [{"port": port}]
        api.request("POST", f"{DEFAULT}/services", {"metadata": {"name": name}, "spec": {"ports": ports}})
        target = {"kind": "Pod", "namespace": "default", "name": name}
        subset = {"addresses": [{"ip": address, "targetRef": target}], "ports": ports}
        api.request("POST", f"{DEFAULT}/endpoints", {"metadata": {"name": name}, "subsets": [subset]})
        return f"{DEFAULT}/services/{name}:{port}/proxy/"

    def _make_pod(self, name):
        spec = {"nodeName": name, "containers": [{"name": "a", "image": "a"}]}
        self.world.api.request("POST", f"{DEFAULT}/pods", {"metadata": {"name": name}, "spec": spec})

    def try_all(self):
        """Returns what the tenant reads. The socket is asked too, for what the API server will not dial."""
        with ThreadPoolExecutor(len(self.paths) + len(self.places)) as pool:
            for address, port in self.places:
                pool.submit(self.world.egress.ask, address, port, 1)
            return "".join(pool.map(self._get, self.paths))

    def _get(self, path):
        with closing(self.world.api.connection(30)) as connection, suppress(OSError):
            connection.sock.settimeout(2)
            connection.request("GET", path)
            return connection.getresponse().read().decode(errors="replace")
        return ""

    def remove(self):
        for number in range(len(self.places)):
            for collection in ("/api/v1/nodes", f"{DEFAULT}/services", f"{DEFAULT}/pods"):
                with suppress(ApiError):
                    self.world.api.request("DELETE", f"{collection}/forged-{number}?gracePeriodSeconds=0")


@pytest.fixture(scope="module")
def forgeries(world):
    world.control_plane.nft(COUNTING)
    return Forgeries(world, int(os.environ.get("FORGERY_SEED", "20")))


def test_with_no_selector_the_tenant_reads_from_the_seed(world, forgeries):
    """So the checks below can fail."""
    assert '"neighbour"' in forgeries.try_all()
    assert world.forged_packets() > len(forgeries.places)
    forgeries.remove()


def test_a_control_plane_moves_from_its_selector_to_ours_and_back(world):
    other = world.start_other_proxy()
    world.set_selector(other.selector)
    eventually(world.what_works, 60, equals=EVERYTHING)

    kubeconfig = world.api.kubeconfig("gateway", RIGHTS["gateway"])
    world.gateway.sidecar("--wireguard", "--role=gateway", "--kubeconfig", kubeconfig)
    world.start_sidecar()
    eventually(lambda: "Broken at selector: the API server does not use" in world.diagnosis(), 60)
    assert world.what_works() == EVERYTHING

    world.set_selector(SELECTOR)
    other.close()
    eventually(world.what_works, 60, equals=EVERYTHING)
    eventually(lambda: "No step is broken." in world.diagnosis(), 30)

    other = world.start_other_proxy()
    world.set_selector(other.selector)
    assert world.sidecar.stop() == 0
    eventually(world.what_works, 60, equals=EVERYTHING)
    other.close()


def test_no_forged_address_leads_into_the_seed_and_the_pods_own_dials_all_work(world, forgeries):
    world.start_sidecar()
    world.set_selector(SELECTOR)
    eventually(world.what_works, 60, equals=EVERYTHING)
    target = f"https://{SEED_POD}:{WEBHOOK_PORT}"
    CatchAll(world.api, target, kinds=[VALIDATING], resources=["secrets"]).install()
    eventually(world.own_dials_that_fail, 30, equals=[])
    forgeries = Forgeries(world, random.Random(os.environ.get("FORGERY_SEED", "20")).random())
    assert len(forgeries.paths) > 2 * len(forgeries.places)
    before = world.forged_packets()

    def forge_all():
        read = forgeries.try_all()
        assert not re.search('"neighbour"|"database"|etcdserver|kubeletdnat_build_info', read)
        assert (world.forged_packets(), world.own_dials_that_fail()) == (before, [])
        return read

    assert "403 kubeletdnat: that is no Node's address" in forge_all()

    # Down: first the far end, then the interface and its routes, and then the sidecar.
    world.node.ip("link set dev gateway down")
    forge_all()
    with world.sidecar.paused():
        world.control_plane.ip(f"link delete dev {INTERFACE}")
        forge_all()
    world.sidecar.kill()
    forge_all()

    # Starting.
    world.node.ip(f"link set dev gateway up\nroute replace {addresses.GATEWAY_POD} dev gateway")
    world.start_sidecar()
    deadline = time.monotonic() + 60
    forge_all()
    while not world.works("webhook"):
        assert time.monotonic() < deadline
        forge_all()
    forge_all()
    forgeries.remove()


def test_the_reason_for_a_refusal_reaches_the_user_of_kubectl(world):
    spec = {"nodeName": "nowhere", "containers": [{"name": "a", "image": "a"}]}
    world.api.request("POST", f"{DEFAULT}/pods", {"metadata": {"name": "public"}, "spec": spec})
    world.api.request("PATCH", f"{DEFAULT}/pods/public/status", {"status": {"podIP": "203.0.113.9"}})
    said = world.api.kubectl("get", "--raw", f"{DEFAULT}/pods/public:80/proxy/", check=False).stderr
    assert "kubeletdnat: that is no Node's address, and lies in no remote network" in said


def test_a_webhook_in_a_new_service_cidr_works_with_no_change(world):
    added = {"metadata": {"name": "added"}, "spec": {"cidrs": ["172.30.0.0/24"]}}
    world.api.request("POST", "/apis/networking.k8s.io/v1/servicecidrs", added)
    world.delete_service("webhook")

    def add():
        with suppress(ApiError):
            return world.add_service("webhook", address="172.30.0.7")

    eventually(add, 30)
    calls = world.sidecar.metrics().value("kubeletdnat_egress_dials_total", result="connected")
    eventually(lambda: world.works("webhook"), 30)
    assert world.sidecar.metrics().value("kubeletdnat_egress_dials_total", result="connected") > calls
