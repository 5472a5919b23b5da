"""The tunnel's far end: what it forwards, what it refuses, and what it repairs."""

import re
import select
import socket
import struct
from ipaddress import ip_address

import pytest

from tests.integration.connects import begin_connect, who_answers
from tests.lab import ACCESS_V4, ACCESS_V6, LAYOUTS, Answer, Kubermatic, consistently, eventually, link
from tests.lab.addresses import GATEWAY, TUNNEL_POD

WORKER = ("10.1.1.11", "2001:db8::11")
WORKER_ACCESS = ("10.254.1.11", "fd00:254::11")
FIN, SYN, RST, ACK = 1, 2, 4, 16


@pytest.fixture
def start(topology, dual):
    """Starts the gateway alone. The pod then dials access addresses, by the routes that a VPN pushes."""
    topology.tunnel.push()
    return lambda *more: topology.gateway.sidecar(*dual, "--role", "gateway", *more).wait_ready()


def names(pod, addresses, timeout=10):
    return [pod.ask(address, timeout=timeout) for address in addresses]


def counter(host):
    """Counts the packets for the access networks that arrive at a host, before anything can drop them."""
    host.nft(f"""
        table inet lab_count {{
            counter seen {{ }}
            chain arriving {{
                type filter hook prerouting priority raw
                iifname "lo" return
                ip daddr {ACCESS_V4} counter name seen
                ip6 daddr {ACCESS_V6} counter name seen
            }}
        }}
    """)
    return lambda: int(re.search(r"packets (\d+)", host.nft("list counter inet lab_count seen\n"))[1])


def test_packets_follow_a_node_with_both_ends_ours(topology, api, dual, backend):
    pod = topology.control_plane
    topology.add_node("first", internal="10.1.1.11", external="192.0.2.101")
    pod.sidecar(*dual, "--backend", backend).wait_ready()
    assert pod.ask("192.0.2.101") is None

    topology.gateway.sidecar(*dual, "--backend", backend, "--role", "gateway").wait_ready()
    assert set(topology.gateway.netfilter()) == {backend}
    assert pod.call("192.0.2.101", timeout=10) == Answer("first", "10.1.1.11", 10250, GATEWAY[0])

    topology.add_node("second", internal="10.1.1.12")
    eventually(lambda: pod.ask("10.1.1.12"), equals="second")

    # The same last two octets: only the gateway's rule changes.
    topology.serve("moved", "10.2.1.11")
    api.set_addresses("first", internal="10.2.1.11", external="192.0.2.101")
    eventually(lambda: pod.ask("192.0.2.101"), equals="moved")

    with pod.stream("10.1.1.12", timeout=10) as stream:
        api.delete_node("second")
        eventually(lambda: pod.ask("10.254.1.12") is None)
        assert stream.echoes(100_000)
    assert topology.leaked() == 0


@pytest.mark.parametrize("backend", LAYOUTS)
def test_route_networks_are_masqueraded_and_no_others(topology, dual, backend):
    pod = topology.control_plane
    routed, others = ("172.25.0.7", "fd00:25::7"), ("172.26.0.7", "fd00:26::7")
    for network in ("172.24.0.0/14", "fd00:20::/28"):
        topology.let_through(network)
    topology.tunnel.push(*others)
    topology.start_both(*dual, "--backend", backend, "--route", "172.25.0.0/16", "--route", "fd00:25::/64")

    for address, source in zip(routed, GATEWAY, strict=True):
        assert pod.call(address, timeout=10) == Answer(address, address, 10250, source)
    assert names(pod, others, timeout=0.3) == [None, None]


def checksum(data):
    total = sum(struct.unpack(f"!{len(data) // 2}H", data)) % 0xFFFF
    return struct.pack("!H", 0xFFFF - total)


def send_odd_packets(pod, address):
    """Sends what a connect would not, most of which conntrack calls invalid. Returns how many."""
    is_v6 = ":" in address
    family = socket.AF_INET6 if is_v6 else socket.AF_INET
    ends = ip_address(TUNNEL_POD[is_v6]).packed + ip_address(address).packed
    every_flags = (SYN, ACK, SYN | ACK, FIN, FIN | ACK, RST, SYN | FIN, 0)
    with pod.socket(family, socket.SOCK_RAW, socket.IPPROTO_TCP) as raw:
        for bits in every_flags:
            header = struct.pack("!HHIIBBH", 40000 + bits, 10250, 1, 1, 5 << 4, bits, 1024)
            pseudo = ends + struct.pack("!HH", socket.IPPROTO_TCP, 20)
            raw.sendto(header + checksum(pseudo + header) + bytes(2), (address, 0))
    with pod.socket(family, socket.SOCK_DGRAM) as udp:
        udp.sendto(b"stray", (address, 9))
    with pod.socket(family, socket.SOCK_RAW, socket.IPPROTO_ICMPV6 if is_v6 else socket.IPPROTO_ICMP) as ping:
        kind, rest = bytes([128 if is_v6 else 8, 0]), struct.pack("!HH", 1, 1)
        ping.sendto(kind + checksum(kind + rest) + rest, (address, 0))
    return len(every_flags) + 2


@pytest.mark.parametrize("backend", LAYOUTS)
def test_an_access_address_without_a_node_is_not_forwarded(topology, dual, start, backend):
    pod = topology.control_plane
    arrived, forwarded = counter(topology.gateway), counter(topology.nodes)
    topology.add_node("worker", internal=WORKER)
    # Not even when a --route network holds the access network.
    gateway = start("--backend", backend, "--route", "10.0.0.0/8", "--route", "fd00:200::/24")

    def send():
        return sum(send_odd_packets(pod, address) for address in ("10.254.9.9", "fd00:254::99"))

    sent = send()
    eventually(arrived, equals=sent)
    assert names(pod, WORKER_ACCESS) == ["worker"] * 2
    assert forwarded() == 0

    # Without our rules, the gateway's default routes carry every one.
    gateway.stop()
    topology.gateway.kubeletdnat("cleanup")
    eventually(forwarded, equals=send())


@pytest.mark.parametrize("backend", LAYOUTS)
def test_a_connect_just_ahead_of_its_rule_succeeds_on_a_retransmit(topology, start, backend):
    pod, arrived = topology.control_plane, counter(topology.gateway)

    # With no rules at all, the SYN is forwarded and tracked as it is.
    topology.gateway.forward()
    topology.add_node("worker", internal=WORKER)
    topology.add_node("inside", internal="10.254.1.13")
    early = [begin_connect(pod, address) for address in (*WORKER_ACCESS, "10.254.1.13")]
    eventually(lambda: arrived() >= 3)
    assert not select.select([], early, [], 0)[1]
    gateway = start("--backend", backend)
    assert [who_answers(connection, 60) for connection in early] == ["worker", "worker", "inside"]

    with gateway.paused():
        topology.add_node("late", internal=["10.1.1.12", "2001:db8::12"])
        early = [begin_connect(pod, address) for address in ("10.254.1.12", "fd00:254::12")]
        assert not select.select([], early, [], 0.2)[1]
    assert [who_answers(connection, 60) for connection in early] == ["late"] * 2


def test_forwarding_is_turned_back_on(topology, start):
    topology.add_node("worker", internal=WORKER)
    gateway = start("--resync-period", "1h")
    for count, (name, address) in enumerate(
        [
            ("net.ipv4.ip_forward", WORKER_ACCESS[0]),
            ("net.ipv4.conf.tun0.forwarding", WORKER_ACCESS[0]),
            ("net.ipv6.conf.all.forwarding", WORKER_ACCESS[1]),
        ],
        start=1,
    ):
        with gateway.paused():
            topology.gateway.sysctl(name, 0)
            assert topology.control_plane.ask(address, timeout=0.2) is None
        eventually(
            lambda: gateway.metrics().value("kubeletdnat_drift_repairs_total", step="forwarding"),
            equals=count,
        )
        assert topology.control_plane.ask(address, timeout=10) == "worker"


def test_with_a_read_only_proc_ipv4_is_forwarded_and_ipv6_is_reported_with_the_remedy(topology, dual, start):
    topology.add_node("worker", internal=WORKER)
    # As in a pod. The mount is in this host's own namespace.
    topology.gateway.sh("mount -n --bind -o ro /proc/sys /proc/sys")
    remedy = "set net.ipv6.conf.all.forwarding=1 in the pod's securityContext.sysctls"

    result = topology.gateway.kubeletdnat("reconcile", *dual, "--role", "gateway", check=False)
    assert result.returncode == 1
    assert remedy in result.stderr

    gateway = start()
    (complaint,) = gateway.logs(level="error")
    assert "Read-only file system" in complaint["error"]
    assert remedy in complaint["error"]
    assert gateway.metrics().value("kubeletdnat_failures_total", step="forwarding") >= 1
    assert topology.control_plane.ask(WORKER_ACCESS[0], timeout=5) == "worker"
    assert topology.control_plane.ask(WORKER_ACCESS[1], timeout=0.2) is None

    topology.gateway.forward()
    eventually(lambda: gateway.logs(msg="the step works again", step="forwarding"), timeout=60)
    assert names(topology.control_plane, WORKER_ACCESS) == ["worker"] * 2


def test_forwarding_stays_off_until_the_rules_stand(topology, dual):
    """Otherwise a default route would carry every access address."""
    topology.gateway.shim("iptables-nft-restore", "cat >/dev/null; echo refused >&2; exit 1")
    options = ["--role", "gateway", "--backend", "iptables-nft"]
    result = topology.gateway.kubeletdnat("reconcile", *dual, *options, check=False)
    assert (result.returncode, "refused" in result.stderr) == (1, True)
    assert topology.gateway.sysctl("net.ipv4.ip_forward") == "0"


def put_behind_a_narrow_hop(topology, name, addresses):
    """gateway --- near ---1280 bytes--- far --- the node. Neither router says why it drops a packet."""
    near, far, machine = (topology.lab.host(host) for host in ("near", "far", name))
    link((topology.gateway, "narrow0", GATEWAY), (near, "up0", []))
    link((near, "down0", []), (far, "up0", []), mtu=1280)
    link((far, "down0", []), (machine, "up0", addresses))
    topology.gateway.ip("\n".join(f"route add {address} dev narrow0" for address in addresses))
    for host in (near, far, machine):
        host.ip("\n".join(f"route add {address} dev up0" for address in GATEWAY))
    for router in (near, far):
        router.ip("\n".join(f"route add {address} dev down0" for address in addresses))
        router.forward()
        router.nft("table inet lab { chain mute { type filter hook output priority 0; policy drop; }; }\n")
    topology.lab.listeners(machine, name)
    topology.api.add_node(name, addresses)


@pytest.mark.parametrize("backend", LAYOUTS)
def test_a_megabyte_crosses_a_narrow_hop_that_drops_icmp(topology, dual, backend):
    put_behind_a_narrow_hop(topology, "worker", WORKER)
    topology.tunnel.push()
    reconcile = ["reconcile", *dual, "--role", "gateway", "--backend", backend]

    topology.gateway.kubeletdnat(*reconcile, "--path-mtu", 0)
    for address in WORKER_ACCESS:
        with topology.control_plane.stream(address, timeout=10) as stream:
            assert stream.echoes(1000)
            assert not stream.echoes(1_000_000, timeout=0.5)

    topology.gateway.kubeletdnat(*reconcile)
    for address in WORKER_ACCESS:
        with topology.control_plane.stream(address, timeout=10) as stream:
            assert stream.echoes(1_000_000, timeout=30)


def damages(backend):
    if backend == "nftables":
        return [
            "nft delete table inet kubeletdnat",
            "nft flush chain inet kubeletdnat hide",
            "nft flush chain inet kubeletdnat relay",
            "nft flush map inet kubeletdnat dnat6",
            "nft add element inet kubeletdnat dnat4 '{ 10.254.9.9 : 10.1.1.11 }'",
        ]
    four, six = backend, backend.replace("iptables", "ip6tables")
    return [
        f"{four} -t nat -F",
        f"{four} -t nat -F POSTROUTING",
        f"{four} -t mangle -F FORWARD",
        f"{six} -t mangle -F",
        f"{six} -t nat -F node-access-dnat",
        f"{four} -t nat -A node-access-dnat -d 10.254.9.9 -j DNAT --to-destination 10.1.1.11",
    ]


def test_drift_is_repaired_and_nothing_else_is_written(topology, api, start, backend):
    host = topology.gateway
    topology.add_node("worker", internal=WORKER)
    options = ["--backend", backend, "--resync-period", "100ms", "--route", "172.25.0.0/16"]
    gateway = start(*options)
    rules, writes = host.netfilter(), host.writes()

    api.set_ready("worker", False)
    api.set_port("worker", 10351)
    consistently(lambda: host.writes() == writes, duration=0.5)
    gateway.kill()
    gateway = start(*options)
    assert host.writes() == writes

    for count, damage in enumerate(damages(backend), start=1):
        host.sh(damage)
        eventually(lambda: gateway.metrics()["kubeletdnat_drift_repairs_total"], timeout=30, equals=count)
        assert host.netfilter() == rules, damage
    assert names(topology.control_plane, WORKER_ACCESS) == ["worker"] * 2


def old_loop_rules(host, backend):
    """What a shell loop leaves in iptables once it is stopped: its last list, with a node that has gone."""
    tool = "iptables-legacy" if backend == "iptables-legacy" else "iptables-nft"
    host.forward()
    host.sh(f"""
        {tool} -t nat -N old-loop
        {tool} -t nat -A PREROUTING -d {ACCESS_V4} -j old-loop
        {tool} -t nat -A POSTROUTING -s {TUNNEL_POD[0]} -j MASQUERADE
        for low in 1.11 1.66 1.77; do
            {tool} -t nat -A old-loop -d 10.254.$low -j DNAT --to-destination 10.1.$low
        done
        {tool} -t nat -A old-loop -d 10.254.1.13 -j DNAT --to-destination 10.254.1.13
    """)


def test_the_gateway_takes_over_while_the_old_loops_rules_are_still_there(topology, start, backend):
    host, pod = topology.gateway, topology.control_plane
    topology.add_node("worker", internal="10.1.1.11")
    topology.add_node("inside", internal="10.254.1.13")
    topology.add_node("moved", internal="10.2.1.77")
    old_loop_rules(host, backend)
    old_rules = host.netfilter()
    assert names(pod, ["10.254.1.66", "10.254.1.77"]) == ["10.1.1.66", "10.1.1.77"]

    with pod.stream("10.254.1.11") as one, pod.stream("10.254.1.13") as other:
        gateway = start("--backend", backend)
        assert [one.echoes(100_000), other.echoes(100_000)] == [True, True]
    assert names(pod, ["10.254.1.11", "10.254.1.13", "10.254.1.77"]) == ["worker", "inside", "moved"]
    assert pod.ask("10.254.1.66", timeout=0.3) is None

    gateway.stop()
    host.kubeletdnat("cleanup")
    assert host.netfilter() == old_rules


@pytest.mark.parametrize("order", [("gateway", "sidecar"), ("sidecar", "gateway")], ids="-then-".join)
def test_the_old_ends_can_be_replaced_one_at_a_time(topology, api, flags, order):
    pod, old_gateway, kubermatic = topology.control_plane, topology.use_old_gateway(), True
    topology.tunnel.push(ACCESS_V4)
    topology.add_node("worker", internal="10.1.1.11", external="192.0.2.101")
    Kubermatic(pod).sync(api.list_nodes())

    with pod.stream("192.0.2.101", timeout=10) as stream:
        for number, end in enumerate(order, start=2):
            if end == "gateway":
                topology.gateway.sidecar(*flags, "--role", "gateway").wait_ready()
                old_gateway.remove()
                topology.old_gateway = None
            else:
                pod.controller(*flags).wait_ready()
                kubermatic = False
            topology.add_node(f"after-{end}", internal=f"172.16.{number}.200", external=f"192.0.2.{number}")
            if kubermatic:
                Kubermatic(pod).sync(api.list_nodes())
            eventually(lambda address=f"192.0.2.{number}": pod.ask(address), equals=f"after-{end}")
            assert pod.ask("192.0.2.101", timeout=10) == "worker"
            assert stream.echoes(100_000)
