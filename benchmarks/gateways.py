"""WireGuard gateways: how soon a replica is found and fails over, whether it stays put, and its cost."""

import contextlib
import os
import random
import re
import statistics
import time
from collections.abc import Callable, Iterator

from benchmarks.fleet import fleet_node, make_pod
from benchmarks.meters import first_child, peak_mebibytes, start_sidecar, total_cpu_seconds
from benchmarks.results import Results
from benchmarks.stopwatch import BareWatch
from tests.lab import LAYOUTS, ApiServer, Lab, eventually
from tests.lab.gateways import Gateway, Gateways
from tests.lab.mesh import LEASES, PATIENCE, Replica

_FAILOVERS = "kubeletdnat_gateway_failovers_total"
_RESETS = 3
# The last victim was never taken for silent, so no metric tells when it is back.
_RETURN_SECONDS = 1.2
_IDLE_SECONDS = 80  # with one renewal of the Lease
_LOSS = """
table ip lab_loss {
    chain passing {
        type filter hook forward priority -10;
        meta l4proto udp counter numgen random mod 100 < 5 counter drop
    }
}
"""


def measure(results: Results, samples: int) -> None:
    with Lab() as lab:
        api = ApiServer(lab.host("api"))
        world = Gateways.of(lab, api, replicas=2)
        world.start()
        _measure_idle(results, world)
        times = {"A new replica's Lease to its first connection": ([_join(world) for _ in range(samples)], 3)}
        world.add_replica().start().wait_ready()
        lost_nodes = [_fail_over(world, _losing_the_nodes) for _ in range(samples)]
        times["A gateway's loss of the nodes to a new connection"] = lost_nodes, 3
        for case in ("", ", with no API server"):
            if case:
                api.stop()
            silences = [_fail_over(world, _silent) for _ in range(samples)]
            times[f"A silent gateway to a new connection{case}"] = silences, 0.4
        times["A silent gateway to a stream's reset"] = [_wait_in_vain(world) for _ in range(_RESETS)], 10

    results.table("Three replicas behind one UDP port, and two gateways", "", "Median", "Slowest", "Of")
    for name, (each, goal) in times.items():
        median = statistics.median(each)
        results.row(
            name,
            results.goal(f"{median:.2f} s", f"{goal} s", median <= goal),
            f"{max(each):.2f} s",
            len(each),
        )
    failover = statistics.median(times["A silent gateway to a new connection"][0])
    results.headline("From a gateway's silence to a new connection, median", f"{failover:.2f} s")


def measure_at_scale(results: Results, count: int, samples: int) -> None:
    """A change of lane rewrites every translation."""
    results.table(
        f"A silent gateway to a new connection, with {count:,} nodes", "", "Median", f"Slowest of {samples}"
    )
    with Lab() as lab:
        api = ApiServer(lab.host("api"))
        api.add_nodes(map(fleet_node, range(count)))
        world = Gateways.of(lab, api)
        for backend in LAYOUTS:
            world.start("--backend", backend)
            with world.replicas[0].host.stream(world.workers[0].address) as stream:
                times = [_fail_over(world, _silent) for _ in range(samples)]
                assert stream.echoes(), "the rules were so late that allowed IPs moved"
            results.row(backend, f"{statistics.median(times):.2f} s", f"{max(times):.2f} s")
            for machine in (*world.replicas, *world.gateways):
                machine.agent.kill()


def _measure_idle(results: Results, world: Gateways) -> None:
    pod, _ = make_pod(world.lab, world.api)
    plain, _ = start_sidecar(pod, "--kubeconfig", world.api.kubeconfig())
    machines = world.replicas[0], world.gateways[0]
    pids = [plain.pid, *(each.agent.pid for each in machines)]
    pids += [first_child(each.agent.pid) for each in machines]
    before = list(map(total_cpu_seconds, pids))
    time.sleep(_IDLE_SECONDS)
    shares = [
        (total_cpu_seconds(pid) - first) / _IDLE_SECONDS for pid, first in zip(pids, before, strict=True)
    ]
    peaks = list(map(peak_mebibytes, pids))
    plain.stop()

    results.table(f"Idle for {_IDLE_SECONDS} s, with one node", "", "Share of a core", "Peak memory")
    names = "A plain sidecar", "A replica with two gateways", "A gateway with two replicas"
    names += "The replica's wireguard-go", "The gateway's wireguard-go"
    cells = [[f"{share:.2%}", f"{peak:.1f} MiB"] for share, peak in zip(shares, peaks, strict=True)]
    cells[1] = [
        results.goal(cells[1][0], "0.5%", shares[1] < 0.005),
        results.goal(f"{peaks[1] - peaks[0]:.1f} MiB more", "3", peaks[1] - peaks[0] <= 3),
    ]
    for name, row in zip(names, cells, strict=True):
        results.row(name, *row)


def _join(world: Gateways) -> float:
    replica = world.add_replica()
    with contextlib.closing(BareWatch(world.api, LEASES)) as watch:
        replica.start()
        while f'"{replica.name}"'.encode() not in watch.read_event():
            pass
        seconds = until_connected(world, replica, time.monotonic())
    replica.agent.stop()
    world.remove(replica)
    return seconds


@contextlib.contextmanager
def _silent(gateway: Gateway) -> Iterator[None]:
    gateway.set_cable("down")
    yield
    gateway.set_cable("up")


@contextlib.contextmanager
def _losing_the_nodes(gateway: Gateway) -> Iterator[None]:
    gateway.filter("forward", "drop")
    yield
    gateway.host.nft("delete table ip lab\n")


def _fail_over(world: Gateways, fault: Callable[[Gateway], contextlib.AbstractContextManager[None]]) -> float:
    replica = _one_with_a_standby(world)
    gateway = world.in_use_by(replica)
    time.sleep(random.uniform(0.1, 0.35 if fault is _silent else 1.1))  # anywhere between two checks
    began = time.monotonic()
    with fault(gateway):
        return until_connected(world, replica, began)


def _wait_in_vain(world: Gateways) -> float:
    replica = _one_with_a_standby(world)
    gateway = world.in_use_by(replica)
    with replica.host.stream(world.workers[0].address) as stream:
        stream.socket.settimeout(PATIENCE)
        began = time.monotonic()
        with _silent(gateway), contextlib.suppress(ConnectionAbortedError):
            raise AssertionError(f"the stream got {stream.socket.recv(1)!r}, and no reset")
        return time.monotonic() - began


def _one_with_a_standby(world: Gateways) -> Replica:
    time.sleep(_RETURN_SECONDS)
    for each in world.replicas:
        eventually(lambda one=each: world.answering(one), PATIENCE, equals=2)
        eventually(lambda one=each: one.agent.metrics()["kubeletdnat_gateway_failing"], PATIENCE, equals=0)
    return random.choice(world.replicas)


def until_connected(world: Gateways, replica: Replica, began: float) -> float:
    while replica.host.ask(world.workers[0].address, timeout=0.02) != world.workers[0].name:
        assert time.monotonic() < began + PATIENCE, replica.agent.process.tail()
        time.sleep(0.005)
    return time.monotonic() - began


def measure_steadiness(results: Results, seconds: float) -> None:
    """Both hardships at once, which is no easier than either."""
    with Lab() as lab:
        world = Gateways.of(lab, ApiServer(lab.host("api")), replicas=3)
        world.start()
        world.router.nft(_LOSS)
        spinners = 2 * len(os.sched_getaffinity(0))
        for _ in range(spinners):
            world.router.spawn("timeout", int(seconds) + 5, "sh", "-c", "while :; do :; done")
        time.sleep(seconds)
        failovers = sum(replica.agent.metrics()[_FAILOVERS] for replica in world.replicas)
        silences = sum(len(each.agent.logs(msg="a gateway has gone silent")) for each in world.replicas)
        sent, lost = map(int, re.findall(r"packets (\d+)", world.router.nft("list table ip lab_loss\n")))

    results.table(
        f"Three replicas for {seconds / 60:g} minutes, with packet loss and {spinners} busy loops",
        *("Packets lost, of both directions", "Gateways taken for silent", "Failovers"),
    )
    results.row(
        f"{lost / sent:.1%} of {sent:,}", silences, results.goal(f"{failovers:.0f}", "0", not failovers)
    )
