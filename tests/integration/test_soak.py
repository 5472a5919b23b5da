"""A short soak of every topology. `make soak` is the long one."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.lab import BACKENDS
from tests.soak.__main__ import split
from tests.soak.run import schedule
from tests.soak.wireguard import run as wireguard

ROOT = Path(__file__).parents[2]
VPN_FAULTS_EACH = 4
SEED = 292
# The backend, the seed, and what that seed deals.
WIREGUARD = {
    "gateways": ("nftables", 12376, {"gateway cut off", "gateway rolled", "NAT flushed"}),
    "mesh": ("iptables-nft", 47, {"agent's controller killed", "replica cut off"}),
}


def python(*args):
    return subprocess.run([sys.executable, *args], cwd=ROOT, capture_output=True, text=True)


def soak(topology, seed, faults, *more):
    result = python(
        "-m", "tests.soak", f"--topology={topology}", f"--seed={seed}", f"--faults={faults}", *more
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_a_short_soak_passes_in_every_topology():
    with ThreadPoolExecutor() as threads:
        vpn = threads.submit(soak, "vpn", SEED, VPN_FAULTS_EACH * len(BACKENDS))
        others = {
            f"| {topology} | {backend} | {len(faults)} |": threads.submit(
                soak, topology, seed, len(faults), f"--backend={backend}"
            )
            for topology, (backend, seed, faults) in WIREGUARD.items()
        }
    for backend in BACKENDS:
        assert f"vpn on {backend}: passed {VPN_FAULTS_EACH} faults" in vpn.result()
    for row, run in others.items():
        assert row in run.result()


def test_the_short_soak_deals_a_vpn_fault_of_each_sort_and_kills_each_backend_in_mid_write():
    dealt = [{fault.name for fault in schedule(backend, VPN_FAULTS_EACH, SEED)} for backend in BACKENDS]
    sorts = {"killed", "reconcile by hand", "table deleted", "route deleted", "tunnel made again"}
    assert sorts <= set.union(*dealt)
    assert "killed in mid-write" in set.intersection(*dealt)


@pytest.mark.parametrize("topology", WIREGUARD)
def test_the_short_soak_deals_these_faults_and_takes_the_api_server_away(topology):
    """If a change to the faults fails this, choose another seed."""
    backend, seed, names = WIREGUARD[topology]
    dealt = wireguard.schedule(topology, backend, len(names), seed)
    assert {fault.name for fault, _ in dealt} == names
    assert {absence for _, absence in dealt} & {"frozen", "cut off"}


def test_the_faults_are_shared_and_none_is_dropped():
    everything = ["vpn", "gateways", "mesh"]
    shares = split(3000, everything, BACKENDS)
    assert [shares[topology, "nftables"] for topology in everything] == [680, 200, 120]
    for faults in range(1, 100):
        assert sum(split(faults, everything, BACKENDS).values()) == faults


def test_the_soak_imports_none_of_the_product():
    modules = python("-c", "import sys, tests.soak.__main__; print(*sys.modules)").stdout.split()
    assert "tests.soak.oracle" in modules
    assert not {"chains", "kubeletdnat"} & set(modules)
