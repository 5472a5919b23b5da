"""IPv6 and dual stack at both ends, from a pod that has no IPv6 default route."""

import errno
import json
import socket
import struct

import pytest

from tests.lab import ACCESS_V6, LAYOUTS, Answer, Switch, eventually, node
from tests.lab.addresses import GATEWAY


def node_routes(pod):
    """The single addresses that we route, which `ip` prints with no prefix length."""
    routes = json.loads(pod.run("ip", "-6", "-json", "route", "show", "proto", 107).stdout)
    return sorted(route["dst"] for route in routes if "/" not in route["dst"])


@pytest.mark.parametrize("backend", LAYOUTS)
def test_nodes_of_every_shape_are_reached(topology, api, dual, backend):
    pod = topology.control_plane
    topology.add_node("six", internal="2001:db8:1::11", external="2001:db8:e::11")
    topology.add_node("six-first", internal=["2001:db8:1::12", "10.1.1.12"])
    topology.add_node("public", external=["198.51.100.13", "2001:db8:e::13"])
    with pytest.raises(OSError, match=rf"Errno {errno.ENETUNREACH}\b"):
        pod.stream("2001:db8:1::11")

    options = [*dual, "--backend", backend, "--target-address-types", "InternalIP,ExternalIP"]
    ends = topology.start_both(*options)
    for dialled, name, target in [
        ("2001:db8:1::11", "six", "2001:db8:1::11"),
        ("2001:db8:e::11", "six", "2001:db8:1::11"),
        ("2001:db8:1::12", "six-first", "2001:db8:1::12"),
        ("10.1.1.12", "six-first", "10.1.1.12"),
        ("198.51.100.13", "public", "198.51.100.13"),
        ("2001:db8:e::13", "public", "2001:db8:e::13"),
    ]:
        assert pod.call(dialled, timeout=10) == Answer(name, target, 10250, GATEWAY[":" in target])

    # Spellings that the kernel's tools print otherwise than Python, or than the Node.
    odd = ["2001:DB8:0:0:0:0:0:21", "2001:db8:0:1:1:1:1:22", "64:ff9b::192.0.2.23", "2001:db8:0:0:1::24"]
    for number, address in enumerate(odd):
        topology.add_node(f"odd-{number}", internal=address)
        eventually(lambda address=address: pod.ask(address), equals=f"odd-{number}")

    for end in ends:
        end.stop()
    writes = pod.writes(), topology.gateway.writes()
    ends = topology.start_both(*options)
    assert (pod.writes(), topology.gateway.writes()) == writes
    assert [end.metrics()["kubeletdnat_writes_total"] for end in ends] == [0, 0]

    api.delete_node("six")
    eventually(lambda: (pod.ask("2001:db8:e::11"), pod.ask("fd00:254::11")), equals=(None, None))


def test_an_ipv6_access_network_alone_is_enough(topology, api, backend):
    topology.add_node("six", internal="2001:db8:1::11")
    topology.add_node("four", internal="10.1.1.12")
    flags = ["--kubeconfig", api.kubeconfig(), "--node-access-network", ACCESS_V6, "--backend", backend]
    ends = topology.start_both(*flags)
    assert topology.control_plane.ask("2001:db8:1::11", timeout=10) == "six"
    assert [end.metrics().value("kubeletdnat_nodes", state="no-target") for end in ends] == [1, 1]
    assert topology.gateway.sysctl("net.ipv4.ip_forward") == "0"


def test_node_routes_follow_the_nodes_the_tunnel_and_the_default_route(topology, api, dual):
    pod, tunnel = topology.control_plane, topology.tunnel
    first, second = "2001:db8:1::11", "2001:db8:1::12"
    topology.add_node("first", internal=[first, "10.1.1.11"])
    sidecar, _ = topology.start_both(*dual, "--resync-period", "1h")

    def settles_on(*routes):
        eventually(lambda: node_routes(pod), timeout=30, equals=list(routes))
        eventually(lambda: pod.ask(first), timeout=30, equals="first")

    settles_on(first)
    topology.add_node("second", internal=second)
    settles_on(first, second)
    api.delete_node("second")
    settles_on(first)

    # A node that comes while the tunnel is away gets its route when the tunnel returns.
    tunnel.down()
    assert (node_routes(pod), pod.ask(first)) == ([], None)
    topology.add_node("second", internal=second)
    eventually(lambda: sidecar.metrics()["kubeletdnat_rules"], equals=3)
    tunnel.up()
    settles_on(first, second)
    tunnel.delete()
    tunnel.create()
    settles_on(first, second)

    # The source is now eth0's address, which the gateway can answer only if it is masqueraded.
    pod.ip("address add fd00:1ab:9::2/64 dev eth0 nodad\nroute add ::/0 dev eth0")
    settles_on()
    pod.ip("route delete ::/0 dev eth0")
    settles_on(first, second)

    # What went while we were away is known from the kernel alone.
    sidecar.kill()
    api.delete_node("second")
    sidecar = pod.sidecar(*dual).wait_ready()
    settles_on(first)

    sidecar.stop()
    pod.kubeletdnat("cleanup")
    assert pod.run("ip", "-6", "route", "show", "proto", 107).stdout == ""


@pytest.mark.parametrize("variant", ["iptables-nft", "iptables-legacy"])
def test_a_split_layout_carries_ipv6_and_folds_back(topology, api, dual, variant):
    pod, hosts = topology.control_plane, (topology.control_plane, topology.gateway)
    fleet = {f"node-{n}": f"2001:db8:{n % 5:x}::{n * 0x3571 % 0x10000:x}:{n + 1:x}" for n in range(40)}
    # Two prefixes with one interface identifier, and so one natural access address.
    fleet |= {"twin-a": "2001:db8:a::1", "twin-b": "2001:db8:b::1"}
    for name, address in fleet.items():
        topology.serve(name, address)
    topology.add_node("stays", internal="2001:db8:9::9999")
    options = [*dual, "--backend", variant, "--max-chain-rules", 8, "--on-clash", "reassign"]
    ends = topology.start_both(*options)
    flat = [host.netfilter() for host in hosts]

    api.add_nodes(node(name, address) for name, address in fleet.items())
    eventually(lambda: all(pod.ask(address) == name for name, address in fleet.items()), timeout=30)
    for host in hosts:
        assert "-A node-access-dnat -d" in (rules := host.netfilter()[variant])
        assert not [
            line for line in rules.splitlines() if "-A node-access-dnat" in line and "-j DNAT" in line
        ]

    for end in ends:
        end.stop()
    writes = [host.writes() for host in hosts]
    topology.start_both(*options)
    assert [host.writes() for host in hosts] == writes

    for name in fleet:
        api.delete_node(name)
        assert pod.ask("2001:db8:9::9999", timeout=10) == "stays"
    eventually(lambda: [host.netfilter() for host in hosts], timeout=30, equals=flat)


def test_forwarding_keeps_a_default_route_that_a_router_advertised(lab, host):
    router = lab.host("router")
    Switch(router, "fe80::1/64").plug(host)
    host.sysctl("net.ipv6.conf.eth0.accept_ra", 1)

    def default_route():
        return host.run("ip", "-6", "route", "show", "default").stdout

    def advertise():
        with router.enter(), socket.socket(socket.AF_INET6, socket.SOCK_RAW, socket.IPPROTO_ICMPV6) as raw:
            link = socket.if_nametoindex("br0")
            raw.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_HOPS, 255)
            raw.bind(("fe80::1", 0, 0, link))
            raw.sendto(struct.pack("!BBHBBHII", 134, 0, 0, 64, 0, 1800, 0, 0), ("ff02::1", 0, 0, link))
        return default_route()

    eventually(advertise)
    host.forward()
    assert default_route() == ""
    host.forward(False)
    eventually(advertise)

    flags = ["--role", "gateway", "--node-access-network", ACCESS_V6, "--nodes", "-"]
    host.kubeletdnat("reconcile", *flags, input=json.dumps(node("six", "2001:db8:1::11")))
    assert host.sysctl("net.ipv6.conf.all.forwarding") == "1"
    assert "via fe80::1" in default_route()
