"""The sidecar goes on when its surroundings fail it, and says what does not work."""

import fcntl
import os
import resource

import pytest

from tests.integration.files import from_file
from tests.lab import ACCESS_V4, LAYOUTS, Sidecar, consistently, eventually, find, node
from tests.lab.addresses import TUNNEL_POD
from tests.lab.manifests import build, settings


def test_a_log_that_nobody_reads_stops_nothing(topology, pod, api, flags):
    os.mkfifo(pipe := pod.directory / "stderr")
    with open(os.open(pipe, os.O_RDWR), "rb") as never_read:
        fcntl.fcntl(never_read, fcntl.F_SETPIPE_SZ, 4096)
        process = pod.spawn("sh", "-c", f'exec "$0" run --log-debug "$@" 2>{pipe}', pod.program(), *flags)
        sidecar = Sidecar(pod, process, 8090).wait_ready()
        api.add_node("noisy", "10.1.1.12")

        def chatter():
            api.set_addresses("noisy", ["10.1.1.12", os.urandom(100_000).hex()])
            return sidecar.metrics()["kubeletdnat_log_records_dropped_total"]

        eventually(chatter, 60)
        topology.add_node("worker", "10.1.1.11")
        eventually(lambda: pod.ask("10.1.1.11"), equals="worker")
        assert sidecar.stop() == 0


def test_a_reader_that_is_only_late_loses_nothing(host):
    flags = from_file(host, *(node(f"bare-{number}") for number in range(1000)))
    said = host.sh(
        f"kubeletdnat reconcile {' '.join(flags)} 2>&1 >/dev/null | {{ head -c1; sleep 0.3; cat; }}"
    )
    assert said.count("node gets less than it should") == 1000


def test_without_its_role_it_turns_ready_in_the_end_and_works_once_that_is_back(topology, pod, api, flags):
    topology.add_node("worker", "10.1.1.11")
    api.grant("kubeletdnat", [])
    sidecar = pod.sidecar(*flags, "--ready-timeout", "500ms").wait_ready()
    assert sidecar.logs(msg="ready with no good round, because of --ready-timeout")
    assert (sidecar.metrics()["kubeletdnat_last_sync_timestamp_seconds"], pod.netfilter()) == (0, {})
    api.kubeconfig()
    eventually(lambda: pod.ask("10.1.1.11"), 60, equals="worker")


def test_running_out_of_descriptors_is_a_failure_that_passes(topology, pod, flags, backend):
    more = ["--backend", backend, "--resync-period=100ms", "--watch-timeout=2s", "--probe-period=100ms"]
    sidecar = pod.sidecar(*flags, *more, "--log-debug").wait_ready()
    limits = resource.prlimit(sidecar.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(sidecar.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    topology.add_node("worker", "10.1.1.11")
    topology.api.set_ready("worker", False)
    eventually(lambda: sidecar.logs(msg="a step failed; trying again"))
    eventually(lambda: sidecar.logs(msg="watch failed; trying again"))
    resource.prlimit(sidecar.pid, resource.RLIMIT_NOFILE, limits)

    topology.add_node("later", "10.1.1.12")
    eventually(lambda: (pod.ask("10.1.1.11"), pod.ask("10.1.1.12")), 30, equals=("worker", "later"))
    assert "Traceback" not in sidecar.process.output()


@pytest.mark.parametrize("limit", [5, 6, 8])
def test_a_command_with_too_few_descriptors_says_so_in_a_line(host, limit):
    command = ["prlimit", f"--nofile={limit}", host.program(), "reconcile", *from_file(host)]
    result = host.run(*command, "--backend=iptables-nft", check=False)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert "Too many open files" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("backend", LAYOUTS)
def test_a_sealed_pod_lets_nothing_in_by_the_tunnel_but_answers(lab, topology, pod, backend):
    topology.serve("worker", "10.1.1.11")
    lab.listeners(pod, "pod", 6443)
    flags = [*from_file(pod, node("worker", "10.1.1.11")), "--backend", backend]

    def from_the_gateway():
        return [topology.gateway.ask(address, 6443, 0.3) for address in TUNNEL_POD]

    pod.kubeletdnat("reconcile", *flags, "--seal")
    assert (from_the_gateway(), pod.ask("10.1.1.11")) == ([None, None], "worker")
    assert topology.seed.ask("100.127.0.2", 6443) == "pod"
    assert pod.kubeletdnat("plan", *flags, "--seal", "--exit-code").returncode == 0
    pod.kubeletdnat("reconcile", *flags)
    assert from_the_gateway() == ["pod", "pod"]


@pytest.mark.parametrize("part", ["vpn/control-plane", "mesh/control-plane"])
def test_the_shipped_sidecar_is_sealed_probes_and_turns_ready_in_any_case(part):
    _, environment = settings(build(part))
    assert {"KUBELETDNAT_SEAL", "KUBELETDNAT_PROBE_PERIOD", "KUBELETDNAT_READY_TIMEOUT"} <= set(environment)


def test_a_dead_vpn_behind_a_live_interface_shows_long_before_the_next_pass(topology, pod, flags):
    topology.add_node("worker", "10.1.1.11")
    sidecar = pod.sidecar(*flags, "--probe-period", "1h").wait_ready()
    eventually(lambda: sidecar.metrics()["kubeletdnat_nodes_reachable"], equals=1)
    assert sidecar.metrics()["kubeletdnat_path_up"] == 1

    topology.gateway.nft(f"insert rule inet lab passing ct original ip daddr {ACCESS_V4} drop\n")
    eventually(lambda: sidecar.logs(level="error", msg="no node answers the probe"), 60)
    metrics = sidecar.metrics()
    assert (metrics["kubeletdnat_path_up"], metrics["kubeletdnat_vpn_interface_up"]) == (0, 1)


def test_a_node_counts_as_programmed_only_while_its_rules_are_in_the_kernel(topology, pod, flags):
    topology.add_node("worker", "10.1.1.11")
    sidecar = pod.sidecar(*flags, "--backend", "iptables-nft").wait_ready()

    def counts():
        return [
            sidecar.metrics().value("kubeletdnat_nodes", state=state) for state in ("programmed", "pending")
        ]

    fault = pod.shim("fault", "exit 4")
    pod.shim("iptables-nft-restore", f'[ ! -e {fault} ] || exit 4; exec {find("iptables-nft-restore")} "$@"')
    sidecar.stop()
    topology.add_node("later", "10.1.1.12")
    sidecar = pod.sidecar(*flags, "--backend", "iptables-nft", "--ready-timeout=1ms").wait_ready()
    eventually(counts, equals=[1, 1])
    assert (pod.ask("10.1.1.11"), pod.ask("10.1.1.12")) == ("worker", None)

    pod.run("iptables-nft", "-t", "nat", "-F")
    eventually(counts, equals=[0, 2])
    fault.unlink()
    eventually(counts, equals=[2, 0])
    consistently(lambda: pod.ask("10.1.1.12") == "later", 0.1)
