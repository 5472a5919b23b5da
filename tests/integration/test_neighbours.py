"""Other programs' nf_tables state, however new or large, neither stops us nor slows us."""

from contextlib import closing
from ipaddress import ip_address

import pytest

from chains import choice, netlink, nfnetlink, process
from chains.addresses import Destination
from chains.errors import KernelError
from chains.foreign import tables
from chains.ruleset import OutboundFrame
from tests.integration.files import from_file
from tests.integration.patient import INTERNAL, WORKER, Diagnosis, Patient
from tests.lab import debian13, eventually, find
from tests.lab.mesh import PATIENCE

NEWER_SET = "add table ip lab_newer\nadd set ip lab_newer s { type ipv4_addr; }\n"
FILTER = "type filter hook output priority 0;"
FRAME = OutboundFrame("node-access-dnat", "tun0", (4,))


def flush_and_await_repair(host):
    healthy = host.netfilter()  # by nft 1.0.6
    debian13.nft(host, "flush table inet kubeletdnat\n")
    eventually(host.netfilter, equals=healthy)


def every_command_works(host, flags):
    assert "No changes" in host.kubeletdnat("plan", *flags, "--exit-code").stdout
    assert "worker" in host.kubeletdnat("status", *flags).stdout
    found = Diagnosis(host.kubeletdnat("doctor", *flags, "-o", "json"))
    assert found.steps["foreign-rules"]["state"] == "ok", found


def test_a_newer_set_that_appears_under_both_ends_stops_nothing(topology, flags):
    pod, gateway = topology.control_plane, topology.gateway
    topology.add_node("worker", internal=INTERNAL)
    ends = {gateway: [*flags, "--role", "gateway"], pod: flags}
    sidecars = [host.sidecar(*own).wait_ready() for host, own in ends.items()]
    for host, own in ends.items():
        debian13.nft(host, NEWER_SET)
        flush_and_await_repair(host)
        assert pod.ask(INTERNAL, timeout=10) == "worker"
        every_command_works(host, own)
    assert [sidecar.stop() for sidecar in sidecars] == [0, 0]

    for host, own in ends.items():
        host.kubeletdnat("cleanup")
        assert host.netfilter() == {}
        host.kubeletdnat("reconcile", *own)
        assert set(host.netfilter()) == {"nftables"}
    assert pod.ask(INTERNAL, timeout=10) == "worker"


def test_a_mesh_starts_beside_a_newer_set(mesh):
    machines = mesh.add_worker("worker"), mesh.add_replica("replica")
    for machine in machines:
        debian13.nft(machine.host, NEWER_SET)
    mesh.start()
    for machine in machines:
        flush_and_await_repair(machine.host)
        every_command_works(machine.host, machine.flags)
    eventually(mesh.unreached, PATIENCE, equals=[])
    for machine in machines:
        assert machine.agent.stop() == 0
        machine.command("reconcile")
        machine.host.kubeletdnat("cleanup")
        assert machine.host.netfilter() == {}


def test_a_table_that_crashes_nft_is_named_and_hides_no_other(topology, pod):
    topology.serve("worker", INTERNAL)
    patient = Patient(pod)
    debian13.write_tables(pod)
    patient.doctor().warns("foreign-rules", "table ip lab_newer: nft failed: Segmentation fault")

    pod.nft(f"table ip wall {{ chain c {{ {FILTER} tcp dport 10250 reject; }}; }}\n")
    assert pod.ask(INTERNAL) is None
    patient.doctor().blames("foreign-rules", "ip wall c", "")


def test_without_nft_the_rules_work_and_only_a_hooked_table_is_a_doubt(topology, pod):
    topology.serve("worker", INTERNAL)
    pod.sh("mount --bind /dev/null /usr/sbin/nft; mount --bind /dev/null /usr/lib/*/libnftables.so.1")
    debian13.nft(pod, "table inet idle { chain c { drop; }; }\n")
    patient = Patient(pod, "--backend", "nftables")
    assert pod.ask(INTERNAL, timeout=10) == "worker"
    patient.doctor().finds_nothing()

    debian13.nft(pod, f"table inet busy {{ chain c {{ {FILTER} }}; }}\n")
    patient.doctor().warns("foreign-rules", "table inet busy: nft is not installed")


def test_every_chain_of_a_table_with_flags_is_read(host):
    table = f"table inet owned {{ flags owner; chain d {{ drop; }}; chain c {{ {FILTER} jump d; }}; }}"
    owner = host.spawn("sh", "-c", f"(echo 'add {table}'; echo 'list tables'; sleep 60) | nft -i")
    owner.wait_for_output("table inet owned\n")
    with host.enter():
        chains, faults = tables.read(FRAME)
    (chain,) = (each for each in chains if each.tool == "nftables")
    assert (len(chain.rules_of("c")), len(chain.rules_of("d")), faults) == (1, 1, [])


def test_an_nft_that_hangs_on_one_table_costs_only_that_table(host):
    for name in ("lab_slow", "lab_quick"):
        host.nft(f"table inet {name} {{ chain {name} {{ {FILTER} }}; }}\n")
    host.shim("nft", f'q=$(cat); case $q in *slow*) exec sleep 600;; esac; echo "$q" | {find("nft")} "$@"')
    with host.enter():
        chains, faults = tables.read(FRAME)
    assert [chain.name for chain in chains if chain.tool == "nftables"] == ["lab_quick"]
    assert faults == ["table inet lab_slow: nft did not finish in 10 s and was killed"]


@pytest.mark.parametrize("script", ["yes", "yes >&2"])
def test_a_tool_that_prints_without_end_is_killed(script):
    with pytest.raises(KernelError, match="printed over 1 MiB"):
        process.run_tool(["sh", "-c", script], most_bytes=1 << 20)


def crowd(host, name, chains):
    lines = [f"add table inet {name}", *(f"add chain inet {name} c{n}" for n in range(chains))]
    lines += [f"add set inet {name} s{n} {{ type ipv4_addr; }}" for n in range(chains // 10)]
    lines += [f"add table inet {name}_{n}" for n in range(chains // 10)]
    for start in range(0, len(lines), 2000):
        host.nft("\n".join(lines[start : start + 2000]) + "\n")


def test_what_we_read_does_not_grow_with_other_programs_tables_chains_and_sets(host, monkeypatch):
    received, real = [], netlink.Socket.recv
    monkeypatch.setattr(netlink.Socket, "recv", lambda *call: received.append(real(*call)) or received[-1])
    wanted = {Destination(ip_address(INTERNAL), 10250): ip_address("10.254.1.11")}

    def bytes_for_a_life():
        received.clear()
        chosen = choice.choose("auto", choice.every_backend(FRAME, 512))
        with closing(chosen.backend) as backend:
            assert backend.replace(wanted)
            assert choice.remove_from(chosen.others)[0] == []
            assert not backend.compare(wanted)
            assert backend.remove()
        return sum(map(len, received))

    with host.enter():
        crowd(host, "lab_a", 6000)
        first = bytes_for_a_life()
        crowd(host, "lab_b", 6000)
        assert 0 < bytes_for_a_life() < first * 1.1


@pytest.mark.parametrize("role", ["control-plane", "gateway"])
def test_our_iptables_chains_are_found_behind_a_crowd_of_others(host, role):
    crowd(host, "lab_a", 6000)
    host.kubeletdnat("reconcile", *from_file(host, WORKER), "--role", role, "--backend", "iptables-nft")
    with host.enter():
        assert nfnetlink.any_chain_mentions("KDNAT-") == (role == "gateway")
    host.kubeletdnat("cleanup")
    assert host.netfilter() == {}
