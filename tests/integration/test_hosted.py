"""A real API server reaches webhooks, aggregated APIs and pods, on the same networks as its seed."""

from contextlib import contextmanager, suppress

import pytest

from tests.lab import KUBELET_PORT, LAYOUTS, eventually
from tests.lab.addresses import TUNNEL_GATEWAY
from tests.lab.hosted import PROBES
from tests.lab.hosted.addresses import (
    API_SERVICE,
    CONTROL_PLANE_POD,
    DATABASE_SERVICE,
    DNS_SERVICE,
    ETCD_SERVICE,
    NODE,
    NODE_NETWORK,
    OUTSIDER,
    POD_NETWORK,
    SERVICE_NETWORK,
    SHARED_POD,
)
from tests.lab.hosted.web import HTTP_PORT, HTTPS_PORT, who_serves

pytestmark = pytest.mark.kubelet

REMOTE = [
    *("--remote-network", f"{POD_NETWORK},{SERVICE_NETWORK},{NODE_NETWORK}"),
    *("--keep-local", "{}:{}".format(*DATABASE_SERVICE)),
    # As the manifests have it.
    "--seal",
]
KEPT_LOCAL = {"etcd": ETCD_SERVICE, "dns": DNS_SERVICE, "database": DATABASE_SERVICE}
# A probe that fails has no answer to wait for.
BRIEFLY = 1


@pytest.fixture(scope="module")
def world(hosted):
    """With a hosted pod that has the address of the control-plane pod itself."""
    hosted.lab.listeners(hosted.add_pod("twin", CONTROL_PLANE_POD), "twin")
    hosted.set_strict_rp_filter(True)
    return hosted


@pytest.fixture(scope="class", params=LAYOUTS)
def ends(world, request):
    """The sidecar and the gateway, for the tests of one class."""
    flags = *REMOTE, "--backend", request.param, "--allowed-port=any"
    with world.seed.uninterrupted(), world.product(*flags) as ends:
        yield ends


@contextmanager
def nothing_leaks(world):
    before = world.seed.leaked()
    yield
    assert world.seed.leaked() == before


def answers(host, address):
    """On the first SYN."""
    with suppress(OSError), host.dial(address, HTTP_PORT, timeout=0.9):
        return True
    return False


def faults(report):
    """What doctor says at each step that is not green."""
    return {step["step"]: step["detail"] for step in report["steps"] if step["state"] != "ok"}


def test_without_the_product_the_seed_answers_and_the_lab_notices_a_leak_or_an_interruption(world):
    pod, leaked = world.control_plane, world.seed.leaked()
    assert [who_serves(host, SHARED_POD) for host in (pod, world.gateway)] == ["neighbour", "backend"]
    assert [host.ask(OUTSIDER, timeout=10) for host in (pod, world.gateway)] == [None, "outsider"]
    assert world.seed.leaked() > leaked

    refusal = f"ip daddr {SERVICE_NETWORK} tcp flags syn reject with tcp reset"
    with pytest.raises(AssertionError, match=r"\['dns-tcp', 'etcd'\]"), world.seed.uninterrupted():
        pod.nft(f"table ip lab_cut {{ chain out {{ type filter hook output priority 0; {refusal}; }}; }}")
    pod.nft("delete table ip lab_cut")


def test_kube_proxy_cannot_change_the_machines_settings(world):
    (host,) = (host for host in world.lab.hosts if world.kube_proxy in host.processes)
    for setting in ("/proc/sys/net/netfilter/nf_conntrack_max", "/sys/module"):
        mounts = host.run("findmnt", "-no", "VFS-OPTIONS", "--target", setting).stdout.splitlines()
        assert mounts[-1].startswith("ro,")


class TestWithRemoteNetworks:
    def test_of_two_pods_with_one_address_ours_is_dialled_and_the_seeds_calls_in(self, world, ends):
        pod = world.control_plane
        for is_strict in (False, True):
            world.set_strict_rp_filter(is_strict)
            assert who_serves(pod, SHARED_POD) == "backend"
            assert pod.ask(CONTROL_PLANE_POD, timeout=10) == "twin"
            assert world.seed.broken() == []
            assert "kubeletdnat_rules" in world.seed.scrape(ends[0])
        assert faults(world.doctor(f"{SHARED_POD}:{HTTP_PORT}")) == {}

    def test_nothing_that_the_admin_creates_captures_what_is_kept_local(self, world, ends):
        pod, api = world.control_plane, world.api
        for name, (address, port) in KEPT_LOCAL.items():
            api.add_node(name, address, port=port)
            world.add_service(name, address=address, port=port)
        world.add_endpoints("outside", *ETCD_SERVICE, external_ips=[API_SERVICE[0], CONTROL_PLANE_POD])
        api.add_node("api", api.address, port=api.port)
        eventually(lambda: ends[0].metrics().value("kubeletdnat_nodes", state="protected"), equals=4)

        assert world.seed.broken() == []
        assert pod.ask(*DATABASE_SERVICE, timeout=10) == "database"
        # In the seed nothing listens on this port, which is the hosted Service's.
        with nothing_leaks(world):
            pod.dial(DATABASE_SERVICE[0], 443).close()
        for name in (*KEPT_LOCAL, "outside"):
            world.delete_service(name)
        for name in (*KEPT_LOCAL, "api"):
            api.delete_node(name)
        eventually(lambda: ends[0].metrics().value("kubeletdnat_nodes", state="protected"), equals=0)

    def test_new_services_and_pods_cost_no_rule_and_work_on_the_first_call(self, world, ends):
        hosts = world.control_plane, world.gateway
        eventually(lambda: ends[1].metrics()["kubeletdnat_rules"], equals=1)
        before = [(host.writes(), host.netfilter()) for host in hosts]
        names = [f"new-{number}" for number in range(5)]
        for name in names:
            assert who_serves(world.control_plane, world.add_service(name), 80, timeout=0.9) == "backend"
        pod = world.kubelet.run_pod("new")
        eventually(lambda: answers(world.gateway, pod.address))
        assert answers(world.control_plane, pod.address)
        assert [(host.writes(), host.netfilter()) for host in hosts] == before
        pod.delete()
        for name in names:
            world.delete_service(name)

    def test_the_gateway_forwards_to_every_port_of_a_node_and_to_nothing_unlisted(self, world, ends):
        pod = world.control_plane
        assert who_serves(pod, NODE) == "host-backend"
        before = world.strays()
        assert (world.gateway.ask(OUTSIDER, timeout=10), world.strays() > before) == ("outsider", True)
        # Its own address, and the one that it would have in transit.
        for address in (OUTSIDER, "251.16.0.9"):
            pod.ip(f"route add {address} via {TUNNEL_GATEWAY[0]}")
            before = world.strays()
            assert (pod.ask(address, timeout=0.2), world.strays()) == (None, before)
            pod.ip(f"route delete {address}")
        for host in (pod, world.gateway):
            assert world.doctor(f"{OUTSIDER}:{KUBELET_PORT}", host=host)["broken"] == "target"
            assert faults(world.doctor("service/default/host-webhook", host=host)) == {}

    def test_with_the_tunnel_down_no_connection_reaches_the_seed(self, world, ends):
        with nothing_leaks(world):
            world.tunnel.down()
            try:
                assert world.working(BRIEFLY) == set()
                assert who_serves(world.control_plane, SHARED_POD, timeout=0.2) is None
                assert world.doctor()["broken"] == "interface"
            finally:
                world.tunnel.up()
            eventually(world.working, 30, equals=set(PROBES))


@pytest.mark.parametrize(
    ("aggregator_routing", "backend"),
    [(False, "nftables"), (True, "iptables-legacy")],  # to our rules, a pod is as any ClusterIP
    ids=["cluster-ips", "aggregator-routing"],
)
def test_each_probe_fails_without_the_flag_and_works_with_it(world, aggregator_routing, backend):
    world.set_aggregator_routing(aggregator_routing)
    dialling = ["--aggregator-routing"] * aggregator_routing
    with world.seed.uninterrupted():
        with world.product("--backend", backend):
            assert world.backend.exec("hostname").stdout == "backend\n"
            assert world.working(BRIEFLY) == set()
            report = world.doctor(*dialling)
            assert (report["broken"], "--remote-network" in str(report)) == ("services", True)
        with world.product(*REMOTE, "--backend", backend):
            eventually(world.working, 30, equals=set(PROBES))
            with nothing_leaks(world):
                assert world.working(timeout=10) == set(PROBES)
                assert world.backend.exec("hostname").stdout == "backend\n"
                assert faults(world.doctor(*dialling)) == {}


def test_a_service_that_the_hosted_cluster_drops_fails_alone_and_doctor_names_it(world):
    """The tunnel and the kubelet work, and every rule is in place."""
    drop = f"tcp dport {HTTPS_PORT} drop"
    world.node.nft(f"table ip lab_policy {{ chain in {{ type filter hook input priority 0; {drop}; }}; }}")
    with world.product(*REMOTE):
        eventually(lambda: world.works("webhook"), 30)
        assert not world.works("host-webhook", BRIEFLY)
        report = world.doctor()
        assert (report["broken"], "default/host-webhook" in faults(report)["services"]) == ("services", True)
    world.node.nft("delete table ip lab_policy")
