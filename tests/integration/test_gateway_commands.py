"""The one-shot commands in the gateway's role."""

import json

import pytest

from tests.lab import ACCESS_V4, ACCESS_V6, node

NODES = [node("worker", ["10.1.1.11", "2001:db8::11"]), node("inside", "10.254.1.13")]
ANSWERS = {"10.254.1.11": "worker", "fd00:254::11": "worker", "10.254.1.13": "inside"}
# The kernel lists a single address, and a network of every address, each in a way of its own.
ROUTES = "172.25.0.0/16,172.26.0.9/32,0.0.0.0/0,fd00:25::/64,fd00:26::9/128,::/0"


@pytest.fixture
def command(topology, backend):
    topology.tunnel.push()
    for item in NODES:
        topology.serve(item["metadata"]["name"], *(a["address"] for a in item["status"]["addresses"][:-1]))
    flags = ["--role", "gateway", "--backend", backend, "--nodes", "-", "--route", ROUTES]
    flags += ["--node-access-network", ACCESS_V4, "--node-access-network", ACCESS_V6]
    return lambda *words, **options: topology.gateway.kubeletdnat(
        *words, *flags, input=json.dumps(NODES), **options
    )


def answers(topology, timeout=10):
    return {address: topology.control_plane.ask(address, timeout=timeout) for address in ANSWERS}


def test_plan_reconcile_and_cleanup(topology, command, backend):
    host = topology.gateway
    plan = command("plan", "--exit-code", check=False)
    assert plan.returncode == 3
    for line in ("node worker", "+ 10.254.1.11 -> 10.1.1.11", "~ net.ipv4.ip_forward = 1"):
        assert line in plan.stdout
    assert (host.netfilter(), host.sysctl("net.ipv4.ip_forward")) == ({}, "0")

    assert f"3 rules for 2 nodes, on {backend}: updated rules, forwarding" in command("reconcile").stdout
    assert answers(topology) == ANSWERS
    writes = host.writes()
    assert "nothing to change" in command("reconcile").stdout
    assert host.writes() == writes

    assert host.kubeletdnat("cleanup").stdout == f"removed rules from {backend}\n"
    assert host.netfilter() == {}
    assert set(answers(topology, timeout=0.1).values()) == {None}


def test_what_render_prints_loads_and_leaves_nothing_to_do(topology, command, backend):
    host = topology.gateway
    if backend == "nftables":
        host.nft(command("render", "--format", "nft").stdout)
    else:
        for program in ("iptables", "ip6tables"):
            restore = f"{backend.replace('iptables', program)}-restore"
            host.run(restore, "--noflush", input=command("render", "--format", program).stdout)
    host.forward()

    assert answers(topology) == ANSWERS
    plan = command("plan", "--exit-code", check=False)
    assert (plan.returncode, plan.stdout) == (0, f"No changes. 3 rules on {backend}.\n")


def test_an_access_network_of_one_address_reads_back_as_written(host, backend):
    networks = "10.254.0.1/32,fd00:254::1/128"
    flags = ["--role", "gateway", "--backend", backend, "--nodes", "-", "--node-access-network", networks]
    host.kubeletdnat("reconcile", *flags, input=json.dumps(NODES))
    plan = host.kubeletdnat("plan", "--exit-code", *flags, input=json.dumps(NODES), check=False)
    assert plan.returncode == 0, plan.stdout
