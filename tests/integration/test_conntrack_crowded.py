"""Stale connections are found among any number of others, and nothing else waits for the search."""

import math
import socket
import time
import tracemalloc
from contextlib import closing
from ipaddress import ip_address, ip_network

import pytest

from chains import netlink
from chains.addresses import SOCKET_FAMILY, Destination
from chains.conntrack import Conntrack, Suspects
from kubeletdnat.cluster.node import Node, NodeAddress
from kubeletdnat.config import Config
from kubeletdnat.plan.observations import Observations
from kubeletdnat.sync.kernel import Kernel
from kubeletdnat.sync.round import Round
from tests.integration.connects import begin_connect, who_answers
from tests.lab import ACCESS_V4, KUBELET_PORT, link
from tests.lab.unanswered import leave_unanswered, strangers, tracked

DELETIONS = "kubeletdnat_conntrack_deletions_total"


@pytest.fixture
def tracker(lab):
    """A host that tracks connections, whose neighbour drops all that it is sent."""
    host, sink = lab.host("tracker"), lab.host("sink")
    link(
        (host, "eth0", ["192.0.2.1/24", "2001:db8::1/64"]), (sink, "eth0", ["192.0.2.2/24", "2001:db8::2/64"])
    )
    host.ip("route add default via 192.0.2.2\nroute add ::/0 via 2001:db8::2")
    host.nft("table inet lab { chain out { type filter hook output priority 0; ct state new; }; }\n")
    sink.nft(
        "table inet lab { chain in { type filter hook prerouting priority 0; ip protocol tcp drop; }; }\n"
    )
    with host.enter():
        yield host


@pytest.fixture
def conntrack(tracker):
    with closing(Conntrack()) as conntrack:
        yield conntrack


class DeafToFilters(netlink.Socket):
    """As Linux before 5.8, which reads no attribute of a request for a dump."""

    def send(self, message):
        is_dump = int.from_bytes(message[6:8], "little") & netlink.DUMP
        return super().send((20).to_bytes(4, "little") + message[4:20] if is_dump else message)


def test_the_table_is_never_held_in_memory(tracker, conntrack):
    leave_unanswered(tracker, strangers(5000))
    tracemalloc.start()
    try:
        assert sum(conntrack.sweep(4, lambda seen: str(seen.dialled) == "172.16.0.9:10250")) == 1
        assert tracemalloc.get_traced_memory()[1] < 400_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kernel", ["filters", "ignores filters"])
@pytest.mark.parametrize("count", [1, 9])
@pytest.mark.parametrize(("first", "loopback"), [("203.0.113.1", "127.0.0.1"), ("2001:db8:1::1", "::1")])
def test_only_unanswered_suspects_go(tracker, conntrack, monkeypatch, kernel, count, first, loopback):
    if kernel == "ignores filters":
        monkeypatch.setattr(netlink, "Socket", DeafToFilters)
    addresses = [ip_address(first) + number for number in range(20)]
    for address in addresses:
        begin_connect(tracker, str(address)).close()
    family = addresses[0].version
    with socket.create_server((loopback, 80), family=SOCKET_FAMILY[family]), tracker.dial(loopback, 80):
        suspects = Suspects([*addresses[:count], ip_address(loopback)])
        assert sum(conntrack.sweep(family, lambda _: True, suspects)) == count
        left = tracker.sh(f"conntrack -L -f ipv{family} -p tcp")
    assert [each for each in addresses if f" dst={each} " in left] == addresses[count:]
    assert "ESTABLISHED" in left


def test_the_kernel_sends_only_the_entries_of_a_changed_address(tracker, conntrack):
    leave_unanswered(tracker, strangers(10_000))
    steps = list(conntrack.sweep(4, lambda _: True, Suspects([ip_address("172.16.0.9")])))
    assert sum(steps) == 1
    assert len(steps) <= 2 < len(list(conntrack.sweep(4, lambda _: False)))


def test_an_empty_table_is_not_walked(tracker, conntrack):
    tracker.sh("conntrack --flush")
    assert list(conntrack.sweep(4, lambda _: True)) == []
    with begin_connect(tracker, "172.16.0.9"):
        assert sum(conntrack.sweep(4, lambda _: True)) == 1


def test_several_addresses_share_one_walk_of_the_table_unless_it_is_crowded(tracker, conntrack):
    def parts_read(count):
        suspects = Suspects([ip_address("203.0.113.1") + number for number in range(count)])
        return len(list(conntrack.sweep(4, lambda _: True, suspects)))

    # An empty table is not walked. An answered entry is not sent, so each walk is one part.
    with socket.create_server(("127.0.0.1", 80)), tracker.dial("127.0.0.1", 80):
        assert parts_read(3) == parts_read(1) == 1
    leave_unanswered(tracker, strangers(21_000))
    assert parts_read(3) == 3


def test_a_connection_that_is_answered_after_the_dump_stays(tracker, conntrack):
    with tracker.socket(socket.AF_INET, socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 53))
        with tracker.socket(socket.AF_INET, socket.SOCK_DGRAM) as client:
            client.sendto(b"?", ("127.0.0.1", 53))
            assert sum(conntrack.sweep(4, lambda _: server.sendto(*server.recvfrom(1)) > 0)) == 0
    assert "dport=53" in tracker.sh("conntrack -L")


def test_entries_in_zones_and_without_ports_go_too(tracker, conntrack):
    tracker.nft(
        "table ip lab_zones { chain out { type filter hook output priority raw;"
        " ip daddr 203.0.113.1 ct zone set 7; ip daddr 203.0.113.2 ct original zone set 8; }; }\n"
    )
    leave_unanswered(tracker, ["203.0.113.1", "203.0.113.2"])
    with tracker.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP) as ping:
        ping.sendto(b"\x08\0\0\0\0\x05\0\x01", ("203.0.113.3", 0))
    seen = set()
    assert sum(conntrack.sweep(4, lambda each: not seen.add(str(each.dialled)))) == 3
    assert seen == {"203.0.113.1:10250", "203.0.113.2:10250", "203.0.113.3"}


def test_a_sweep_that_is_paused_or_dropped_disturbs_no_other_call(tracker, conntrack):
    leave_unanswered(tracker, strangers(2000))
    sweep = conntrack.sweep(4, lambda _: False)
    next(sweep)
    source, dialled = (
        Destination(ip_address("192.0.2.1"), 1024),
        Destination(ip_address("172.16.0.9"), KUBELET_PORT),
    )
    assert conntrack.look_up(source, dialled) == (dialled, dialled, source)
    sweep.close()
    assert sum(conntrack.sweep(4, lambda _: True)) == 2000
    assert conntrack.look_up(source, dialled) is None


def test_an_early_connect_succeeds_when_the_table_is_full(topology, pod, flags):
    topology.silence_seed()
    sidecar = pod.sidecar(*flags).wait_ready()
    # The limit is the machine's, but each namespace is counted against it alone.
    limit = int(pod.sysctl("net.netfilter.nf_conntrack_max"))
    leave_unanswered(pod, strangers(limit + 2000))
    assert limit - 100 < tracked(pod) <= limit
    early = begin_connect(pod, "10.1.1.11")
    topology.add_node("worker", internal="10.1.1.11")
    assert who_answers(early, 40) == "worker"
    assert sidecar.metrics()[DELETIONS] == 1


def node_at(name, *addresses):
    return {name: Node(name, "", True, tuple(NodeAddress("InternalIP", each) for each in addresses))}


def test_a_node_is_written_while_an_outages_dials_are_still_being_forgotten(topology, pod):
    topology.silence_seed()
    topology.serve("worker", "10.1.1.11")
    addresses = [f"10.1.2.{number}" for number in range(1, 21)]
    with pod.enter():
        config = Config(access_networks=(ip_network(ACCESS_V4),), backend="nftables")
        sync = Round(config, Kernel(config))

        def one_round():
            time.sleep(min(5, max(0, sync.next_due() - time.monotonic())))
            status = sync.run(time.monotonic())
            assert not status.failures
            return sum(outcome.forgotten for outcome in status.outcomes.values())

        sync.observe(Observations().add(Node, node_at("gone", *addresses)))
        one_round()
        leave_unanswered(pod, addresses, each=1000)
        sync.observe(Observations().add(Node, {"gone": None}))
        forgotten = next(filter(None, (one_round() for _ in range(100))))  # until the sweep is under way

        early = begin_connect(pod, "10.1.1.11")
        sync.observe(Observations().add(Node, node_at("worker", "10.1.1.11")))
        forgotten += one_round()
        assert pod.ask("10.1.1.11") == "worker"
        assert 0 < forgotten < 20_000

        for _ in range(20_000):
            if sync.next_due() == math.inf:
                break
            forgotten += one_round()
    assert forgotten == 20_001
    assert who_answers(early, 40) == "worker"


def test_reconcile_forgets_every_stale_dial_before_it_exits(topology, pod, api, flags):
    topology.silence_seed()
    api.add_node("gone", internal="10.1.2.1")
    pod.kubeletdnat("reconcile", *flags)
    leave_unanswered(pod, ["10.1.2.1"], each=5000)
    assert tracked(pod) >= 5000
    api.delete_node("gone")
    pod.kubeletdnat("reconcile", *flags)
    assert "10.1.2.1" not in pod.sh("conntrack -L")
