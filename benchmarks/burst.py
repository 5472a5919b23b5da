"""A thousand nodes join at once."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime

from benchmarks.fleet import fleet_node, make_pod
from benchmarks.meters import start_sidecar, wait_for_log
from benchmarks.results import Results, ms
from benchmarks.stopwatch import BareWatch
from tests.lab import BACKENDS, ApiServer, Lab
from tests.lab.client import NODES


def measure(results: Results, api: ApiServer, count: int, size: int) -> None:
    results.table(
        f"A burst of {size:,} new nodes, on top of {count:,}",
        *("Backend", "Accepted in", "Writes", "Last event to last commit", "As a share of the first"),
    )
    newcomers = [fleet_node(count + number, labels={"burst": "yes"}) for number in range(size)]
    for backend in BACKENDS:
        with Lab() as lab, closing(BareWatch(api, NODES)) as watch, ThreadPoolExecutor(1) as thread:
            pod, _ = make_pod(lab, api)
            sidecar, _ = start_sidecar(pod, "--kubeconfig", api.kubeconfig(), "--backend", backend)
            total = sidecar.logs(msg="ready")[0]["rules"] + 2 * size
            events = thread.submit(lambda watch=watch: [watch.next_event() for _ in range(size)])
            began = time.monotonic()
            api.add_nodes(newcomers)
            accepted = time.monotonic() - began
            wait_for_log(sidecar.process, f'"rules": {total},')
            writes = sidecar.logs(msg="updated rules")[1:]
            # The record is made after the tool has returned, and so errs on the late side.
            lag = datetime.fromisoformat(writes[-1]["time"]).timestamp() + 0.001 - events.result()[-1]
            assert pod.netfilter()[backend].count("10.254.") == total
        share = f"{lag / accepted:.3f}"
        results.row(
            backend,
            f"{accepted:.2f} s",
            len(writes),
            ms(lag),
            results.goal(share, "0.1", lag <= accepted / 10),
        )
        api.request("DELETE", f"{NODES}?labelSelector=burst")
