"""The tools and the kernel misbehave. A stand-in shows only what the real tool cannot be made to."""

import fcntl
import threading
from contextlib import closing
from ipaddress import ip_address
from pathlib import Path

import pytest

from chains import process
from chains.addresses import Destination
from chains.errors import KernelError
from chains.iptables.backend import Iptables
from chains.ruleset import OutboundFrame
from tests.integration.files import fleet, from_file
from tests.lab import eventually, find, node
from tests.lab.programs import SCRIPTS

FRAME = OutboundFrame("node-access-dnat", "tun0", (4,))
WORKER = node("worker", "10.1.1.11")
# Their script is far larger than a pipe.
MANY = {Destination(ip_address("10.1.0.0") + n, 10250): ip_address("10.254.0.0") + n for n in range(2000)}
RESTORE = "iptables-nft-restore"


def one_line(result, status):
    """The command's last word, with no traceback before it."""
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


def test_a_tool_that_prints_a_megabyte_before_it_reads_does_not_deadlock(host):
    host.shim(RESTORE, f'head -c 1000000 /dev/zero; head -c 1000000 /dev/zero >&2; exec {find(RESTORE)} "$@"')
    with host.enter(), closing(Iptables("nft", FRAME, 512)) as backend:
        backend.replace(MANY)
        assert not backend.compare(MANY)


def test_a_tool_that_never_exits_is_killed_with_its_children_and_reaped(host, monkeypatch):
    pids = host.directory / "pids"
    shim = host.shim(RESTORE, f"sleep 600 & echo $$ $! > {pids}; wait")
    with host.enter(), closing(Iptables("nft", FRAME, 512)) as backend:
        with monkeypatch.context() as patch, pytest.raises(KernelError, match="did not finish"):  # noqa: PT012
            patch.setattr(process, "DEADLINE_SECONDS", 1)
            backend.replace(MANY)
        tool, child = (Path("/proc", pid, "cmdline") for pid in pids.read_text().split())
        assert not tool.exists()
        eventually(lambda: not child.exists() or not child.read_bytes())

        shim.write_text(f'#!/bin/sh\nexec {find(RESTORE)} "$@"\n')
        assert len(backend.replace(MANY).translations) == len(MANY)


def test_sigterm_does_not_wait_for_a_tool_that_hangs(host, flags):
    host.shim(RESTORE, "touch hanging; exec sleep 600")
    sidecar = host.sidecar(*flags, "--backend", "iptables-nft")
    eventually((host.directory / "hanging").exists, timeout=60)
    assert sidecar.stop(timeout=10) == 0
    assert "sleep" not in host.sh("cat /proc/[0-9]*/comm")


def test_a_table_that_iptables_cannot_read_is_never_taken_for_empty(host):
    flags = [*from_file(host, WORKER), "--backend", "iptables-nft"]
    host.kubeletdnat("reconcile", *flags)
    host.nft("add rule ip nat OUTPUT meta mark set numgen inc mod 2\n")
    writes = host.writes()
    for command in ("reconcile", "plan"):
        assert "cannot read the nat table" in one_line(host.kubeletdnat(command, *flags, check=False), 1)
    assert host.writes() == writes


def test_the_warning_about_legacy_tables_stays_out_of_the_rules(host):
    host.sh("iptables-legacy -t nat -N theirs")
    flags = [*from_file(host, *fleet(200)), "--backend", "iptables-nft"]
    host.kubeletdnat("reconcile", *flags)
    assert "Warning" in host.run("iptables-nft-save", "-t", "nat").stderr
    assert host.kubeletdnat("plan", *flags, "--exit-code").returncode == 0


def test_a_rejected_restore_is_shown_with_the_lines_around_it(host):
    host.shim(RESTORE, f'sed "s/--dport 10250/--dport nonsense/" | {find(RESTORE)} "$@"')
    result = host.kubeletdnat("reconcile", *from_file(host, WORKER), "--backend", "iptables-nft", check=False)
    assert "around: " in one_line(result, 1)
    assert "-d 10.1.1.11/32" in one_line(result, 1)
    assert host.netfilter() == {}


def test_the_xtables_lock_is_waited_for_but_not_for_ever(host):
    flags = [*from_file(host, WORKER), "--backend", "iptables-legacy"]
    with host.file("/run/xtables.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "xtables lock" in one_line(host.kubeletdnat("reconcile", *flags, check=False), 1)
        threading.Timer(3, fcntl.flock, [lock, fcntl.LOCK_UN]).start()
        host.kubeletdnat("reconcile", *flags)
    assert "10.254.1.11" in host.netfilter()["iptables-legacy"]


def test_a_read_only_run_stops_only_legacy_and_the_error_says_what_to_change(host):
    host.sh("mount -o remount,ro /run")
    flags = from_file(host, WORKER)
    result = host.kubeletdnat("reconcile", *flags, "--backend", "iptables-legacy", check=False)
    assert "XTABLES_LOCKFILE" in one_line(result, 1)
    host.kubeletdnat("reconcile", *flags, "--backend", "iptables-legacy", env={"XTABLES_LOCKFILE": "lock"})
    assert set(host.netfilter()) == {"iptables-legacy"}


@pytest.mark.parametrize(
    ("capabilities", "backend", "complaint"),
    [
        ("", "auto", "NET_ADMIN"),
        (",+net_admin", "iptables-legacy", "NET_RAW"),
        (",+net_admin", "iptables-nft", None),
        (",+net_admin", "nftables", None),
    ],
)
def test_each_backend_needs_only_its_capabilities_and_names_a_missing_one(
    host, capabilities, backend, complaint
):
    confined = ["setpriv", f"--bounding-set=-all{capabilities}", "--inh-caps=-all", SCRIPTS / "kubeletdnat"]
    result = host.run(*confined, "reconcile", *from_file(host, WORKER), "--backend", backend, check=False)
    if complaint:
        assert complaint in one_line(result, 1)
    assert (result.returncode, set(host.netfilter())) == ((1, set()) if complaint else (0, {backend}))


def test_with_ipv6_off_ipv4_works_and_ipv6_is_reported_only_if_asked_for(topology, pod, backend):
    pod.sysctl("net.ipv6.conf.all.disable_ipv6", 1)
    topology.serve("worker", "10.1.1.11")
    flags = [*from_file(pod, node("worker", ["2001:db8::11", "10.1.1.11"])), "--backend", backend]
    result = pod.kubeletdnat("reconcile", *flags, "--node-access-network", "fd00:254::/64", check=False)
    assert "while IPv6 is off (net.ipv6.conf.lo.disable_ipv6 is set)" in one_line(result, 1)
    assert pod.ask("10.1.1.11") == "worker"

    said = pod.kubeletdnat("reconcile", *flags).stderr
    assert '"level": "info"' in said
    # Not that IPv6 is off, but that the API server will dial an address which nothing maps.
    (warning,) = (line for line in said.splitlines() if "warning" in line)
    assert '"reason": "unmapped-first"' in warning
    assert "2001:db8" not in str(pod.netfilter())
    assert pod.ask("10.1.1.11") == "worker"


def test_with_ipv6_off_a_dual_stack_sidecar_turns_ready_and_takes_ipv6_up_later(topology, pod, flags):
    pod.sysctl("net.ipv6.conf.all.disable_ipv6", 1)
    topology.add_node("worker", internal=["2001:db8::11", "10.1.1.11"])
    sidecar = pod.sidecar(*flags, "--node-access-network", "fd00:254::/64").wait_ready()
    assert pod.ask("10.1.1.11") == "worker"
    assert sidecar.metrics()["kubeletdnat_routes_refused"] == 1

    pod.sysctl("net.ipv6.conf.all.disable_ipv6", 0)
    eventually(lambda: pod.sh("ip -6 route show proto 107").count("dev tun0"), timeout=40, equals=2)


def test_a_legacy_table_that_we_may_not_read_stops_no_other_backend(host):
    host.sh("iptables-legacy -t nat -N theirs")
    confined = ["setpriv", "--bounding-set=-all,+net_admin", "--inh-caps=-all", SCRIPTS / "kubeletdnat"]
    for arguments in (["reconcile", *from_file(host, WORKER)], ["cleanup"]):
        assert "cannot look for rules of ours in another backend" in host.run(*confined, *arguments).stderr
    assert (set(host.netfilter()), host.ip("route show proto 107")) == ({"iptables-legacy"}, "")


def test_failing_tools_leave_no_zombies_or_descriptors(host):
    host.shim(RESTORE, "exit 4")
    descriptors = len(list(Path("/proc/self/fd").iterdir()))
    children = Path(f"/proc/self/task/{threading.get_native_id()}/children")
    before = children.read_text()
    with host.enter():
        tool = process.find_tool(RESTORE)
        assert {process.run_tool([tool], "input\n").status for _ in range(1000)} == {4}
    assert len(list(Path("/proc/self/fd").iterdir())) <= descriptors
    assert children.read_text() == before
