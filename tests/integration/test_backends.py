"""Choosing a backend, moving between them, and sharing a namespace with other writers."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.integration.files import fleet, from_file
from tests.lab import ACCESS_V4, BACKENDS, Kubermatic, eventually, find, node

WORKER = node("worker", "10.1.1.11")
IPTABLES = BACKENDS[1:]
# Leaves the backends in an order that makes each of the six moves once.
TOUR = [BACKENDS[n] for n in (0, 1, 2, 0, 2, 1, 0)]
READ_WITH_LIBIPTC = """
import iptc, json
print(json.dumps({
    chain.name: [
        [rule.dst, rule.out_interface, [m.dport for m in rule.matches], rule.target.name]
        + ([rule.target.to_destination] if rule.target.name == "DNAT" else [])
        for rule in chain.rules
    ]
    for chain in iptc.Table(iptc.Table.NAT).chains if chain.rules
}))
"""


def chosen(result):
    (record,) = (json.loads(line) for line in result.stderr.splitlines() if "chose a backend" in line)
    return record["backend"], record["why"]


@contextmanager
def connecting(host, address):
    """Connects without a pause meanwhile, and collects who answered."""
    answers, done = [], threading.Event()

    def connect():
        while not done.wait(0.005) and len(answers) < 20_000:
            answers.append(host.ask(address, timeout=0.9))  # less than a retransmit

    with ThreadPoolExecutor(1) as thread:
        thread.submit(connect)
        try:
            yield answers
        finally:
            done.set()


def test_auto_takes_nftables_and_leaves_legacy_unloaded(host):
    result = host.kubeletdnat("reconcile", *from_file(host, WORKER))
    assert chosen(result) == ("nftables", "it is the first that works")
    host.kubeletdnat("plan", *from_file(host, WORKER), "--backend", "iptables-legacy")
    host.kubeletdnat("cleanup")
    assert host.sh("cat /proc/net/ip_tables_names /proc/net/ip6_tables_names") == ""


@pytest.mark.parametrize(
    ("holder", "asked"),
    [("iptables-nft", "auto"), ("iptables-legacy", "auto"), ("iptables-legacy", "iptables")],
)
def test_the_backend_that_holds_our_rules_is_kept(host, holder, asked):
    flags = from_file(host, WORKER)
    host.kubeletdnat("reconcile", *flags, "--backend", holder)
    writes = host.writes()
    assert chosen(host.kubeletdnat("reconcile", *flags, "--backend", asked)) == (
        holder,
        "it already holds our rules",
    )
    assert host.writes() == writes


def test_iptables_falls_back_to_legacy_and_says_why(host):
    host.nft(
        "table ip nat "
        "{ chain OUTPUT { type nat hook output priority -100; meta mark set numgen inc mod 2; }; }\n"
    )
    backend, why = chosen(host.kubeletdnat("reconcile", *from_file(host, WORKER), "--backend", "iptables"))
    assert backend == "iptables-legacy"
    assert "iptables-nft: cannot read the nat table" in why


def test_a_live_pod_moves_between_any_two_backends_and_loses_nothing(topology, pod, flags):
    topology.add_node("worker", internal="10.1.1.11")
    sidecar = pod.sidecar(*flags, "--backend", TOUR[0]).wait_ready()
    with pod.stream("10.1.1.11") as stream, connecting(pod, "10.1.1.11") as answers:
        for backend in TOUR[1:]:
            sidecar.stop()
            sidecar = pod.sidecar(*flags, "--backend", backend).wait_ready()
            assert set(pod.netfilter()) == {backend}
            assert stream.echoes()
    assert set(answers) == {"worker"}


@pytest.mark.parametrize("backend", IPTABLES)
def test_flat_and_split_are_one_restore_apart(topology, pod, backend):
    topology.serve("worker", "10.1.1.11")
    flags = [*from_file(pod, WORKER, *fleet(300)), "--backend", backend]
    pod.kubeletdnat("reconcile", *flags, "--max-chain-rules", "0")
    flat, writes = pod.netfilter(), pod.writes()
    with connecting(pod, "10.1.1.11") as answers:
        pod.kubeletdnat("reconcile", *flags)
        assert "KDNAT-" in pod.netfilter()[backend]
        pod.kubeletdnat("reconcile", *flags, "--max-chain-rules", "0")
    assert (pod.netfilter(), pod.writes(), set(answers)) == (flat, writes + 2, {"worker"})


@pytest.mark.parametrize("backend", IPTABLES)
def test_a_change_rewrites_only_the_chain_that_differs(host, backend):
    host.kubeletdnat("reconcile", *from_file(host, *fleet(1000)), "--backend", backend)
    script = host.directory / "script"
    host.shim(f"{backend}-restore", f'tee {script} | {find(f"{backend}-restore")} "$@"')
    host.kubeletdnat("reconcile", *from_file(host, *fleet(1001)), "--backend", backend)
    assert [line[0] for line in script.read_text().splitlines()].count(":") == 2  # one for each address
    assert len(script.read_text().splitlines()) < 70


@pytest.mark.parametrize("variant", IPTABLES)
def test_we_and_kubermatics_controller_take_over_from_each_other_without_a_write(topology, pod, api, variant):
    for number in (2, 10, 100):  # sorted as text, 10 comes before 2
        topology.add_node(f"node-{number}", internal=f"10.1.1.{number}", external=f"192.0.2.{number}")
    theirs = Kubermatic(pod, variant)
    assert theirs.sync(api.list_nodes())
    writes = pod.writes()

    ours = pod.controller(
        *("-kubeconfig", api.kubeconfig(), "-node-access-network", "10.254.0.1/16", "-log-format=JSON"),
        *("--log-debug=false", "-pprof-listen-address=:6600", "-v", "2", "-logtostderr"),
    ).wait_ready()
    assert pod.writes() == writes
    assert pod.ask("192.0.2.10") == "node-10"

    topology.add_node("node-3", internal="10.1.1.3")
    eventually(lambda: pod.ask("10.1.1.3"), equals="node-3")
    assert ours.stop() == 0
    assert not theirs.sync(api.list_nodes())


def test_libiptc_reads_back_what_the_legacy_backend_wrote(host):
    worker = node("worker", "10.1.1.11", "192.0.2.101", port=10351)
    host.kubeletdnat("reconcile", *from_file(host, worker), "--backend", "iptables-legacy")
    anywhere, translated = "0.0.0.0/0.0.0.0", ["DNAT", "10.254.1.11:10351"]
    assert json.loads(host.run(sys.executable, "-c", READ_WITH_LIBIPTC).stdout) == {
        "OUTPUT": [[anywhere, None, [], "node-access-dnat"]],
        "POSTROUTING": [[anywhere, "tun0", [], "MASQUERADE"]],
        "node-access-dnat": [
            ["10.1.1.11/255.255.255.255", None, ["10351"], *translated],
            ["192.0.2.101/255.255.255.255", None, ["10351"], *translated],
        ],
    }


@pytest.mark.parametrize("backend", IPTABLES)
def test_writers_that_race_never_double_a_jump(host, api, flags, backend):
    api.add_node("worker", "10.1.1.11")
    # A slow restore holds the window between reading and writing open for all of them.
    host.shim(f"{backend}-restore", f'sleep 1.5; {find(f"{backend}-restore")} "$@"; echo >> restores')
    sidecar = host.sidecar(*flags, "--backend", backend)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda _: host.kubeletdnat("reconcile", *flags, "--backend", backend), range(2)))
    sidecar.wait_ready()
    assert (host.directory / "restores").read_text() == "\n"
    assert host.netfilter()[backend].count("-A OUTPUT") == 1


def test_a_successor_waits_for_the_write_that_a_killed_sidecar_left_running(host, api, flags):
    started = host.directory / "started"
    write = f'echo "$input" | {find("iptables-nft-restore")} "$@"'
    shim = host.shim("iptables-nft-restore", f"input=$(cat); touch started; sleep 3; {write}; rm started")
    sidecar = host.sidecar(*flags, "--backend", "iptables-nft")
    eventually(started.exists, timeout=60)
    sidecar.kill()
    shim.unlink()
    host.kubeletdnat("reconcile", *from_file(host), "--backend", "iptables-nft")
    eventually(lambda: not started.exists())
    assert host.netfilter()["iptables-nft"].count("-A OUTPUT") == 1


def test_a_sidecar_takes_its_rules_back_from_a_reconcile_on_another_backend(topology, pod, flags):
    topology.add_node("worker", internal="10.1.1.11")
    pod.sidecar(*flags, "--backend", "nftables").wait_ready()
    healthy = pod.netfilter()
    pod.kubeletdnat("reconcile", *flags, "--backend", "iptables-nft")
    eventually(pod.netfilter, equals=healthy)
    assert pod.ask("10.1.1.11") == "worker"


def test_cleanup_clears_every_backend_and_every_route(topology, pod):
    routes = pod.ip("route show table all")
    flags = [
        *from_file(pod, *fleet(300), node("six", "2001:db8::6")),
        "--node-access-network",
        "fd00:254::/64",
    ]
    pod.kubeletdnat("reconcile", *flags, "--backend", "nftables")
    for variant in ("nft", "legacy"):
        for tool in ("iptables", "ip6tables"):
            script = pod.kubeletdnat("render", *flags, "--format", tool).stdout
            pod.run(f"{tool}-{variant}-restore", "--noflush", input=script)
    assert set(pod.netfilter()) == set(BACKENDS)

    assert "iptables-legacy, 5 routes" in pod.kubeletdnat("cleanup").stdout
    assert (pod.netfilter(), pod.ip("route show table all")) == ({}, routes)
    assert pod.kubeletdnat("cleanup", "--node-access-network", ACCESS_V4).stdout == "nothing to remove\n"


def test_cleanup_leaves_a_masquerade_and_a_jump_that_are_not_ours(host):
    host.sh("iptables-legacy -t nat -A POSTROUTING -o tun0 -j MASQUERADE")
    theirs = host.netfilter()["iptables-legacy"]
    host.kubeletdnat("reconcile", *from_file(host, WORKER), "--backend", "iptables-nft")
    host.sh("iptables-nft -t nat -A PREROUTING -i eth7 -j node-access-dnat")
    host.kubeletdnat("cleanup")
    assert host.netfilter() == {
        "iptables-legacy": theirs,
        "iptables-nft": "# iptables nat\n:node-access-dnat -\n-A PREROUTING -i eth7 -j node-access-dnat\n",
    }
