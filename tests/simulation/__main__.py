"""The long run. `--first SEED --faults 10` replays one seed."""

import argparse
import statistics
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor

from .run import FAULTS_PER_SEED, Healing, run


def healings(seed: int) -> list[Healing] | str:
    try:
        return list(run(seed))
    except AssertionError as error:
        return str(error)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--faults", type=int, default=100_000)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--jobs", type=int, help="default: one for each core")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.faults // FAULTS_PER_SEED)
    times, failures = defaultdict(list), 0
    with ProcessPoolExecutor(options.jobs) as pool:
        for result in pool.map(healings, seeds, chunksize=10):
            if isinstance(result, str):
                print(result, flush=True)
                failures += 1
            for fault, seconds in () if isinstance(result, str) else result:
                times[fault].append(seconds)
    for fault, each in sorted(times.items()):
        print(
            f"{fault}: {len(each)} healed, median {statistics.median(each):.1f} s, slowest {max(each):.1f} s"
        )
    raise SystemExit(f"{failures} of {len(seeds)} seeds failed" if failures else 0)
