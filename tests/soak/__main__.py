"""`make soak`: the options, and one process for each topology and backend."""

import argparse
import itertools
import multiprocessing
import random
import signal
import sys
import time

from tests.lab import BACKENDS

from .end import DEADLINE
from .report import Report, tables
from .run import soak

# Each topology's part of --faults. The slowest to recover comes first, and has the fewest.
SHARES = {"mesh": 12, "gateways": 20, "vpn": 68}


def split(faults: int, topologies: list[str], backends: list[str]) -> dict[tuple[str, str], int]:
    """How many faults each run gets. A run with none is left out."""
    runs = [(topology, backend) for topology in SHARES if topology in topologies for backend in backends]
    weights = [SHARES[topology] for topology, _ in runs]
    marks = [faults * mark // sum(weights) for mark in itertools.accumulate(weights, initial=0)]
    return {
        run: high - low
        for run, (low, high) in zip(runs, itertools.pairwise(marks), strict=True)
        if high > low
    }


def main() -> int:
    options = _parse()
    backends = list(dict.fromkeys(options.backend or BACKENDS))
    counts = split(options.faults, options.topology or list(SHARES), backends)
    print(f"Seed {options.seed}: {options.faults:,} faults in {len(counts)} runs", flush=True)
    began, reports = time.monotonic(), []
    # On Ctrl-C or SIGTERM the pool ends its workers, and each lab goes with its owner.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    context = multiprocessing.get_context("spawn")
    with context.Pool(min(options.jobs, len(counts)), signal.signal, (signal.SIGINT, signal.SIG_IGN)) as pool:
        runs = [
            pool.apply_async(soak, (*run, count, options.seed, options.only), callback=_show)
            for run, count in counts.items()
        ]
        for run in runs:
            # A pool would wait for ever for a worker that was killed.
            reports.append(run.get(timeout=10 * DEADLINE + 30 * max(counts.values())))
    if passed := not any(report.failure for report in reports):
        print(f"\n{tables(reports)}")
    minutes = (time.monotonic() - began) / 60
    print(f"\nSeed {options.seed}: {'passed' if passed else 'FAILED'} in {minutes:.1f} minutes")
    return 0 if passed else 1


def _show(report: Report) -> None:
    """As each run ends, so that a failure does not wait behind a longer run."""
    print(f"\n{report}", flush=True)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description="See tests/soak/README.md.")
    parser.add_argument("--faults", type=_positive, default=1000, help="over all runs (default: 1000)")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="(default: a new one)")
    parser.add_argument("--topology", action="append", choices=SHARES, help="repeatable (default: all)")
    parser.add_argument("--backend", action="append", choices=BACKENDS, help="repeatable (default: all)")
    parser.add_argument("--only", default="", metavar="PATTERN", help="of the WireGuard faults' names")
    parser.add_argument("--jobs", type=_positive, default=3, help="runs at once (default: 3)")
    return parser.parse_args()


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
