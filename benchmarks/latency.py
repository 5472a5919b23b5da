"""Watch event to kernel commit: the product, Kubermatic's algorithm and kube-proxy."""

import itertools
import statistics
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from benchmarks import kube_proxy
from benchmarks.fleet import contiguous, make_pod, scattered
from benchmarks.meters import start_sidecar
from benchmarks.results import Results, ms, p99
from benchmarks.stopwatch import Generation, Lap, Stopwatch
from tests.lab import BACKENDS, ApiServer, Kubermatic, Lab, find
from tests.lab.client import NODES
from tests.lab.nodes import addresses

KUBERMATIC = "Kubermatic's algorithm"
_GOALS = {"nftables": 300, "iptables-nft": 35}
# Each change meets a contender that has gone back to sleep, as in life.
_PAUSE = 0.15
_fresh = itertools.count(40_000)


def measure(results: Results, api: ApiServer, count: int, samples: int) -> None:
    laps = {f"kubeletdnat, {backend}": _ours(api, backend, count, samples) for backend in BACKENDS}
    laps |= {
        f"kubeletdnat gateway, {backend}": _ours(api, backend, count, samples // 2, "--role", "gateway")
        for backend in _GOALS
    }
    theirs = _kubermatic(api, samples // 10)
    kube_proxy.add_services(api, count)
    laps |= {
        f"kube-proxy, {mode}": kube_proxy.laps(api, mode, count, samples // 4) for mode in kube_proxy.MODES
    }

    results.latencies = {name: [lap.from_event for lap in each] for name, each in laps.items()} | {
        KUBERMATIC: theirs
    }
    medians = {name: statistics.median(each) for name, each in results.latencies.items()}
    # kube-proxy commits several times for one change. We compare with its first, which favours it.
    results.first_commits = firsts = {
        name: statistics.median(lap.to_any_commit for lap in each)
        for name, each in laps.items()
        if name.startswith("kube-proxy")
    }
    best_proxy = min(firsts.values())
    results.headline(
        f"From a Node's change to its rule, at {count:,} nodes on nftables",
        ms(medians["kubeletdnat, nftables"]),
    )
    results.table(
        f"Watch event to kernel commit, at {count:,} nodes",
        *("Contender", "Changes", "Median", "p99", "From the first packet", "To its first commit"),
        *("Times faster than Kubermatic's", "than kube-proxy's first commit"),
    )
    for name, each in results.latencies.items():
        lead, over_proxy = medians[KUBERMATIC] / medians[name], best_proxy / medians[name]
        leads = [f"{lead:.1f}", f"{over_proxy:.2f}"]
        if name.startswith("kubeletdnat") and (goal := _GOALS.get(name.split()[-1])):
            leads = [
                results.goal(f"{lead:.0f}", f"{goal}", lead >= goal),
                results.goal(f"{over_proxy:.1f}", "1", over_proxy > 1),
            ]
        wire = ms(statistics.median(lap.from_wire for lap in laps[name])) if name in laps else ""
        first = ms(firsts[name]) if name in firsts else ""
        results.row(name, len(each), ms(medians[name]), ms(p99(each)), wire, first, *leads)


def _ours(api: ApiServer, backend: str, count: int, samples: int, *flags: str) -> list[Lap]:
    with Lab() as lab:
        pod, _ = make_pod(lab, api)
        start_sidecar(pod, "--kubeconfig", api.kubeconfig(), "--backend", backend, *flags)
        laps = []
        with closing(Stopwatch(api, NODES, pod, is_legacy=backend == "iptables-legacy")) as stopwatch:
            for name, internal, external in _moves(count, samples):
                time.sleep(_PAUSE)
                patch = {"status": {"addresses": addresses(name, internal, external)}}
                laps.append(stopwatch.time_patch(f"{NODES}/{name}/status", patch, internal))
        return laps


def _moves(count: int, samples: int) -> Iterator[tuple[str, str, list[str]]]:
    """A node gets a new InternalIP and loses its ExternalIP, then gets another and has it back."""
    for sample in range(samples // 2):
        number = sample * 37 % count
        for external in ([], [scattered(number)]):
            yield f"node-{number}", contiguous(next(_fresh)), external


def _kubermatic(api: ApiServer, samples: int) -> list[float]:
    """Only its two tools are timed, as if its own work took no time. It starts at the event."""
    with Lab() as lab:
        pod, _ = make_pod(lab, None)
        controller, nodes = Kubermatic(pod), api.list_nodes()
        controller.sync(nodes)
        times = []
        with pod.enter(), ThreadPoolExecutor(1) as thread, closing(Generation(pod)) as generation:
            for sample in range(samples):
                nodes[sample]["status"]["addresses"] = addresses("moved", contiguous(next(_fresh)))
                script = "\n".join(
                    ["*nat", f":{controller.chain} - [0:0]", *controller.rules(nodes), "COMMIT", ""]
                ).encode()
                time.sleep(_PAUSE)
                before, began = generation.read(), time.monotonic()
                subprocess.run([find("iptables-nft-save"), "-t", "nat"], capture_output=True, check=True)
                restore = thread.submit(
                    subprocess.run, [find("iptables-nft-restore"), "--noflush"], input=script, check=True
                )
                # Polled, since a listener would make the kernel announce 20,000 rules first.
                while generation.read() == before and not restore.done():
                    time.sleep(0.001)
                times.append(time.monotonic() - began)
                restore.result()
        return times
