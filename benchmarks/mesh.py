"""A node with a thousand WireGuard peers."""

import statistics
import time
from contextlib import closing

from benchmarks.fleet import contiguous, make_pod
from benchmarks.meters import cpu_seconds, start_sidecar, wait_for_log
from benchmarks.results import Results, ms
from benchmarks.stopwatch import BareWatch
from tests.lab import ApiServer, Lab, node
from tests.lab.client import NODES
from tests.lab.mesh import KEY, made_up_key

_CHANGES = 30


def measure(results: Results, api: ApiServer, count: int) -> None:
    api.add_nodes(_member(number) for number in range(count + 1))
    with Lab() as lab:
        pod, _ = make_pod(lab, api)
        sidecar, seconds = start_sidecar(
            pod,
            *("--kubeconfig", api.admin_kubeconfig, "--role", "node", "--wireguard", "--node-name", "node-0"),
            *("--cluster-cidr", "10.128.0.0/10", "--key-file", pod.directory / "key"),
        )
        cpu = cpu_seconds(sidecar.pid)
        assert len(pod.run("wg", "show", "clusternet", "peers").stdout.split()) == count
        time.sleep(3)  # for the first handshakes to go out

        times = []
        with closing(BareWatch(api, NODES)) as watch:
            for number in range(1, _CHANGES + 1):
                time.sleep(0.15)
                offset = sidecar.process.log.stat().st_size
                api.set_addresses(f"node-{number}", contiguous(30_000 + number))
                watch.next_event()
                began = time.monotonic()
                times.append(wait_for_log(sidecar.process, "updated peers", offset) - began)
        touched = {
            record["written"] + record["removed"] for record in sidecar.logs(msg="updated peers")[-_CHANGES:]
        }
        sidecar.stop()

        (pod.directory / "all.conf").write_text(pod.run("wg", "showconf", "clusternet").stdout)
        whole = statistics.median(
            _time(lambda: pod.run("wg", "setconf", "clusternet", "all.conf")) for _ in range(3)
        )
    api.reset()

    median = statistics.median(times)
    results.table(f"A mesh node with {count:,} peers, on wireguard-go", "", "Figure")
    results.row("Start to ready", f"{seconds:.2f} s, of which {cpu:.2f} s is our CPU")
    results.row("One node's change, event to peer written, median", ms(median))
    results.row("Peers that it touches", results.goal(f"{max(touched)}", "1", touched == {1}))
    results.row("Times faster than `wg setconf` of all peers", f"{whole / median:.0f} ({ms(whole)})")


def _member(number: int):
    cidr = f"10.{128 + number // 256}.{number % 256}.0/24"
    return node(
        f"node-{number}",
        contiguous(number),
        pod_cidrs=cidr,
        annotations={KEY: made_up_key(number)},
        size=10_000,
    )


def _time(action) -> float:
    began = time.monotonic()
    action()
    return time.monotonic() - began
