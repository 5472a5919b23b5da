"""A destination that is refused: the connect is reset at once, and reaches nobody."""

from contextlib import closing
from ipaddress import ip_address

import pytest

from chains import choice
from chains.addresses import Destination
from chains.iptables.backend import render
from chains.nftables.script import whole_table
from chains.ruleset import REFUSED, OutboundFrame, changes_between
from tests.integration.files import from_file
from tests.lab import link, node
from tests.lab.capture import Capture
from tests.lab.release import NEW, OLD

FRAME = OutboundFrame("node-access-dnat", "tun0", (4, 6), refuses=True)
# The pod itself listens on this port, as kube-controller-manager does.
PORT = 10257
LOSERS = [Destination(ip_address(each), PORT) for each in ("192.0.2.7", "2001:db8::7")]
ELSEWHERE = {4: ip_address("192.0.2.8"), 6: ip_address("2001:db8::8")}
REFUSING = {key: REFUSED[key.address.version] for key in LOSERS}
TRANSLATING = {key: ELSEWHERE[key.address.version] for key in LOSERS}


@pytest.fixture
def seed(lab, host):
    seed = lab.host("seed")
    there = ["192.0.2.7/24", "192.0.2.8/24", "2001:db8::7/64", "2001:db8::8/64"]
    link((host, "eth0", ["192.0.2.1/24", "2001:db8::1/64"]), (seed, "pod0", there))
    lab.listeners(seed, "seed", PORT).register("elsewhere", *map(str, ELSEWHERE.values()))
    lab.listeners(host, "pod", PORT)
    return seed


def backend_named(name):
    return closing(choice.choose(name, choice.every_backend(FRAME, 2)).backend)


def answers(host):
    return [host.ask(str(address), port, 5) for address, port in LOSERS]


def assert_refused(host, seed):
    with Capture(seed) as capture:
        for address, port in LOSERS:
            with pytest.raises(ConnectionRefusedError):
                host.dial(str(address), port, 0.9)  # sooner than TCP would try again
    assert capture.outside_wireguard() == []


def test_a_destination_is_refused_translated_and_released_in_turn(host, seed, backend):
    with host.enter(), backend_named(backend) as kernel:
        kernel.replace(REFUSING)
        assert_refused(host, seed)
        assert not kernel.compare(REFUSING)
        assert kernel.compare(TRANSLATING).translations == changes_between(REFUSING, TRANSLATING)

        kernel.update(changes_between(REFUSING, TRANSLATING))
        assert answers(host) == ["elsewhere"] * 2
        kernel.update(changes_between(TRANSLATING, REFUSING))
        assert not kernel.compare(REFUSING)
        kernel.update(changes_between(REFUSING, {}))
        assert answers(host) == ["seed"] * 2


def test_what_render_prints_of_a_refusal_is_what_we_write(host, seed, backend):
    if backend == "nftables":
        host.nft(whole_table(FRAME, REFUSING))
    else:
        for family, tool in ((4, backend), (6, backend.replace("ip", "ip6"))):
            host.run(f"{tool}-restore", "--noflush", input=render(FRAME, REFUSING, family, 2))
    assert_refused(host, seed)
    with host.enter(), backend_named(backend) as kernel:
        assert not kernel.compare(REFUSING)


@pytest.mark.parametrize(
    "damage",
    [
        "flush set inet kubeletdnat refused4",
        "add element inet kubeletdnat dnat4 { 192.0.2.7 . 10257 : 192.0.2.8 }",
        "add element inet kubeletdnat dnat4 { 192.0.2.7 . 10257 : 127.0.0.1 }\n"
        "flush set inet kubeletdnat refused4",
    ],
    ids=["flushed", "also-translated", "led-to-the-pod"],
)
def test_a_damaged_refusal_is_repaired(host, seed, damage):
    with host.enter(), backend_named("nftables") as kernel:
        kernel.replace(REFUSING)
        host.nft(f"{damage}\n")
        assert kernel.replace(REFUSING)
        assert not kernel.compare(REFUSING)
    assert_refused(host, seed)


def test_the_release_takes_back_a_pod_that_refuses_and_no_stream_is_lost(topology, pod, backend):
    topology.serve("winner", "10.1.1.5")
    flags = [*from_file(pod, node("a", "10.1.1.5"), node("b", "10.2.1.5")), "--backend", backend]

    def refuses_after(version):
        pod.version = version
        pod.kubeletdnat("reconcile", *flags)
        return "10.2.1.5" in pod.netfilter()[backend]

    assert refuses_after(NEW)
    with pod.stream("10.1.1.5") as stream:
        for version in (OLD, NEW):
            assert refuses_after(version) == (version == NEW)
            assert (stream.echoes(), pod.ask("10.1.1.5")) == (True, "winner")
