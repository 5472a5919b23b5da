"""Routes follow the tunnel, never replace another's, and never cut a lifeline."""

import pytest

from tests.integration.connects import begin_connect, who_answers
from tests.integration.files import fleet, from_file
from tests.lab import ACCESS_V4, Topology, eventually, node
from tests.lab.addresses import API_SERVER, SEED

GUARD = f"unreachable {ACCESS_V4} metric 1000001"
TUNNEL = f"{ACCESS_V4} dev tun0 scope link metric 1000000"


def our_routes(host):
    return sorted(line.strip() for line in host.ip("route show proto 107").splitlines())


def test_routes_follow_a_tunnel_that_is_late_flaps_and_is_made_again(lab, api, flags):
    topology = Topology(lab, api, connected=False)
    topology.use_old_gateway()
    pod, tunnel = topology.control_plane, topology.tunnel
    topology.add_node("worker", internal="10.1.1.11")
    sidecar = pod.sidecar(*flags, "--resync-period", "1h").wait_ready()

    def is_up():
        return sidecar.metrics()["kubeletdnat_vpn_interface_up"]

    for come, go in [(tunnel.create, tunnel.down), (tunnel.up, tunnel.delete), (tunnel.create, tunnel.down)]:
        eventually(is_up, equals=0)
        assert our_routes(pod) == [GUARD]
        assert sidecar.ready()
        waiting = begin_connect(pod, "10.1.1.11")
        come()
        assert who_answers(waiting, 30) == "worker"
        assert (our_routes(pod), is_up()) == ([TUNNEL, GUARD], 1)
        go()
    assert topology.leaked() == 0


def test_without_our_routes_packets_do_leak(topology, pod):
    pod.kubeletdnat("reconcile", *from_file(pod, node("worker", "10.1.1.11")), "--no-routes")
    assert (our_routes(pod), pod.ask("10.1.1.11")) == ([], None)
    assert topology.leaked() > 0


def test_a_lost_route_comes_back_and_is_counted(pod, flags):
    sidecar = pod.sidecar(*flags, "--resync-period", "1h").wait_ready()
    for count, route in enumerate([GUARD, TUNNEL], 1):
        pod.ip(f"route del {route}")
        eventually(
            lambda: sidecar.metrics().value("kubeletdnat_drift_repairs_total", step="routes"), equals=count
        )
        assert our_routes(pod) == [TUNNEL, GUARD]


def test_an_edited_route_is_put_right(pod, flags):
    pod.sidecar(*flags, "--resync-period", "1h").wait_ready()
    pod.ip(f"route change {ACCESS_V4} dev eth0 metric 1000000")
    eventually(lambda: our_routes(pod), equals=[TUNNEL, GUARD])
    assert "eth0" not in pod.ip(f"route show {ACCESS_V4}")


def test_thousands_of_nodes_with_no_route_get_one_each_and_lose_it_to_a_default(pod):
    nodes = fleet(2000, internal="2001:db8::1", external="2001:db8:1::1")
    flags = [*from_file(pod, *nodes), "--node-access-network", "fd00:254::/64"]
    pod.kubeletdnat("reconcile", *flags)
    assert pod.sh("ip -6 route show proto 107").count("2001:db8:") == 4000
    assert pod.kubeletdnat("plan", *flags, "--exit-code").returncode == 0

    pod.ip("route add ::/0 dev eth0")
    pod.kubeletdnat("reconcile", *flags)
    assert "2001:db8:" not in pod.sh("ip -6 route show proto 107")


def test_the_route_that_a_vpn_pushes_is_neither_blocked_nor_replaced(topology, pod):
    flags = from_file(pod)
    pod.kubeletdnat("reconcile", *flags)
    topology.tunnel.push(ACCESS_V4)
    pod.kubeletdnat("reconcile", *flags)
    assert len(pod.ip(f"route show {ACCESS_V4}").splitlines()) == 3
    assert "metric" not in pod.ip("route get fibmatch 10.254.1.1")

    pod.kubeletdnat("cleanup")
    assert pod.ip(f"route show {ACCESS_V4}").strip() == f"{ACCESS_V4} dev tun0 scope link"


def test_further_routes_come_and_go_with_the_flag(pod):
    flags = from_file(pod)
    pod.kubeletdnat("reconcile", *flags, "--route", "10.244.0.0/16", "--route", "10.96.0.10/32")
    assert "dev tun0" in pod.ip("route get 10.244.3.4")
    assert "dev tun0" in pod.ip("route get 10.96.0.10")
    pod.kubeletdnat("reconcile", *flags)
    assert our_routes(pod) == [TUNNEL, GUARD]


@pytest.mark.parametrize(
    ("address", "what"),
    [(API_SERVER, "the API server"), (SEED, "the default gateway"), ("203.0.113.5", "a tunnel endpoint")],
)
def test_reconcile_refuses_a_route_over_a_lifeline_and_changes_nothing(pod, flags, address, what):
    more = ["--route", f"{address}/31", "--tunnel-endpoint", "203.0.113.5"]
    result = pod.kubeletdnat("reconcile", *flags, *more, check=False)
    assert result.returncode == 2
    assert f"would capture {what} at {address}" in result.stderr
    assert (our_routes(pod), pod.netfilter()) == ([], {})


def test_the_sidecar_leaves_such_a_route_out_and_does_the_rest(topology, pod, flags):
    sidecar = pod.sidecar(*flags, "--route", f"{API_SERVER}/32").wait_ready()
    topology.add_node("worker", internal="10.1.1.11")
    eventually(lambda: pod.ask("10.1.1.11"), equals="worker")
    assert our_routes(pod) == [TUNNEL, GUARD]
    assert "the API server" in sidecar.logs(msg="route refused")[0]["conflict"]
    assert sidecar.metrics()["kubeletdnat_routes_refused"] == 1
