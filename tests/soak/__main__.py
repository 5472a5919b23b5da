"""`make soak`: the options, and one process for each backend."""

import argparse
import multiprocessing
import random
import signal
import sys

from tests.lab import BACKENDS

from .end import DEADLINE
from .run import soak


def main() -> int:
    options = _parse()
    backends = list(dict.fromkeys(options.backend or BACKENDS))
    share, extra = divmod(options.faults, len(backends))
    print(f"Seed {options.seed}: {options.faults:,} faults on {', '.join(backends)}", flush=True)
    passed = True
    # On Ctrl-C or SIGTERM the pool ends its workers, and each lab goes with its owner.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    context = multiprocessing.get_context("spawn")
    with context.Pool(
        min(options.jobs, len(backends)), signal.signal, (signal.SIGINT, signal.SIG_IGN)
    ) as pool:
        runs = [
            pool.apply_async(soak, (backend, share + (place < extra), options.seed))
            for place, backend in enumerate(backends)
        ]
        for run in runs:
            # A pool would wait for ever for a worker that was killed.
            report = run.get(timeout=10 * DEADLINE + 30 * share)
            print(f"\n{report}", flush=True)
            passed &= report.failure is None
    print(f"\nSeed {options.seed}: {'passed' if passed else 'FAILED'}")
    return 0 if passed else 1


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description="The chaos run: docs/soak.md.")
    parser.add_argument("--faults", type=_positive, default=1000, help="over all backends (default: 1000)")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="(default: a new one)")
    parser.add_argument("--backend", action="append", choices=BACKENDS, help="repeatable (default: all)")
    parser.add_argument("--jobs", type=_positive, default=3, help="backends at once (default: 3)")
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
