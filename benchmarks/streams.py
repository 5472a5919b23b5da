"""What survives: streams through flushes and blinks, and webhook calls through a rollout."""

import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from benchmarks.results import Results
from tests.lab import ApiServer, Lab, eventually
from tests.lab.busy_webhook import BusyWebhook
from tests.lab.gateways import Gateways
from tests.lab.mesh import PATIENCE

_BLINK_SECONDS = 3


def measure(results: Results, samples: int) -> None:
    """All at once, since each mostly waits."""
    runs = {
        f"{samples} flushes of one flow or all, with 3 replicas": (_streams, 3, _flush, samples),
        f"{samples} flushes of one flow or all, with 10 replicas": (_streams, 10, _flush, samples),
        f"{samples // 4} blinks of {_BLINK_SECONDS} s, with 3 replicas": (_streams, 3, _blink, samples // 4),
        f"{samples // 10} replacements of the gateway in use, under four busy clients": (
            _calls,
            samples // 10,
        ),
    }
    with ThreadPoolExecutor(len(runs)) as threads:
        futures = {name: threads.submit(*run) for name, run in runs.items()}
    results.table("What survives", "", "Streams or calls", "Lost")
    for name, future in futures.items():
        (count, lost), most = future.result(), 2 if runs[name][0] is _calls else 0
        results.row(name, f"{count:,}", results.goal(str(lost), str(most), lost <= most))


def _streams(replicas: int, fault: Callable[[Gateways], None], count: int) -> tuple[int, int]:
    """Before each fault every replica opens a stream to the kubelet, the pod and the Service."""
    opened = lost = 0
    with Lab() as lab:
        world = Gateways.of(lab, ApiServer(lab.host("api")), replicas=replicas)
        world.start()
        for _ in range(count):
            streams = [
                host.stream(to, timeout=10) for each in world.replicas for host, to, _ in world.paths(each)
            ]
            fault(world)
            with ThreadPoolExecutor(len(streams)) as threads:
                lost += sum(threads.map(lambda stream: not stream.echoes(timeout=PATIENCE), streams))
            opened += len(streams)
            for stream in streams:
                stream.close()
            world.wait_connected()
    return opened, lost


def _flush(world: Gateways) -> None:
    world.forget_flows(random.choice([None, random.choice(world.replicas)]))


def _blink(world: Gateways) -> None:
    replica = random.choice(world.replicas)
    victim = random.choice([replica, world.in_use_by(replica)])
    victim.set_cable("down")
    time.sleep(_BLINK_SECONDS)
    victim.set_cable("up")


def _calls(count: int) -> tuple[int, int]:
    with Lab() as lab:
        world = Gateways.of(lab, ApiServer(lab.host("api")))
        world.start()
        with BusyWebhook(world) as webhook:
            for _ in range(count):
                calls = webhook.calls
                eventually(lambda before=calls: webhook.calls > before + 20)
                world.replace(world.in_use_by(world.replicas[0]))
    return webhook.calls, len(webhook.failures)
