"""How long damage lasts. Each time counts from before the damaging tool starts."""

import time
from collections.abc import Callable
from contextlib import closing

from benchmarks.fleet import make_pod
from benchmarks.meters import peak_mebibytes, start_sidecar, wait_for_log
from benchmarks.results import Results, ms
from benchmarks.stopwatch import Generation
from tests.lab import ACCESS_V4, BACKENDS, ApiServer, Host, Lab, Process

_TRIES = 5
_PATIENCE = 60
_LEGACY_RESYNC = 4
_WRONG = "10.254.255.255"


def measure(results: Results, api: ApiServer, count: int) -> None:
    results.table(
        f"Damage to repair, the slowest of {_TRIES}, at {count:,} nodes",
        *("Backend", "Table flushed", "One rule edited", "Route deleted", "Peak memory by then"),
    )
    for backend in BACKENDS:
        is_legacy = backend == "iptables-legacy"
        limit, period = (_LEGACY_RESYNC, f"{_LEGACY_RESYNC}s") if is_legacy else (1, "1h")
        with Lab() as lab:
            pod, _ = make_pod(lab, api)
            flags = ["--kubeconfig", api.kubeconfig(), "--backend", backend, "--resync-period", period]
            process = start_sidecar(pod, *flags)[0].process
            healthy, cells = pod.netfilter(), []
            flush, edit, lose_route = _damages(pod, backend, healthy[backend])
            for damage in (flush, edit, lose_route):
                times = []
                for _ in range(_TRIES):
                    if damage is lose_route:
                        times.append(_until_logged(process, damage, "updated routes"))
                    elif backend == "iptables-nft":
                        times.append(_until_committed(pod, process, damage))
                    else:
                        times.append(_until_logged(process, damage, "repaired"))
                    assert pod.netfilter() == healthy
                cells.append(results.goal(ms(max(times)), f"{limit} s", max(times) <= limit))
            peak = peak_mebibytes(process.pid)
        name = backend + (f", resync {period}" if is_legacy else "")
        results.row(name, *cells, results.goal(f"{peak:.0f} MiB", "80", peak <= 80))


def _until_logged(process: Process, damage: Callable[[], object], sign: str) -> float:
    offset, began = process.log.stat().st_size, time.monotonic()
    damage()
    return wait_for_log(process, sign, offset) - began


def _until_committed(pod: Host, process: Process, damage: Callable[[], object]) -> float:
    """For a repair that is one commit. Describing 10,000 rules for the log comes after it."""
    with closing(Generation(pod)) as generation:
        repaired = generation.read() + 2
        offset, began = process.log.stat().st_size, time.monotonic()
        damage()
        while generation.read() < repaired and time.monotonic() < began + _PATIENCE:
            time.sleep(0.001)
        seconds = time.monotonic() - began
        wait_for_log(process, "repaired", offset)
        assert generation.read() == repaired
    return seconds


def _damages(pod: Host, backend: str, rules: str):
    def lose_route() -> None:
        pod.ip(f"route del {ACCESS_V4} dev tun0")

    if backend == "nftables":
        key = next(line for line in rules.splitlines() if " : 10.254." in line).partition(" : ")[0].strip()
        element = "element inet kubeletdnat dnat4"
        edit = f"delete {element} {{ {key} }}\nadd {element} {{ {key} : {_WRONG} }}\n"
        return lambda: pod.nft("flush ruleset\n"), lambda: pod.nft(edit), lose_route
    _, chain, *rule, _ = next(line for line in rules.splitlines() if " -j DNAT " in line).split()
    edit = ["-R", chain, "1", *rule, f"{_WRONG}:10250"]
    return (
        lambda: pod.run(backend, "-w", "-t", "nat", "-F"),
        lambda: pod.run(backend, "-w", "-t", "nat", *edit),
        lose_route,
    )
