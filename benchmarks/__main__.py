import argparse
import gc
from pathlib import Path

from benchmarks import __doc__ as summary
from benchmarks import (
    burst,
    connect,
    crowds,
    data_path,
    footprint,
    gateways,
    kube_proxy,
    latency,
    mesh,
    planning,
    repair,
    router,
    scale,
    streams,
)
from benchmarks.fleet import fleet_node
from benchmarks.results import PAGE, Results
from tests.lab import ApiServer, Lab

PARTS = (
    "data",
    "connect",
    "remote",
    "scale",
    "plan",
    "gateways",
    "steady",
    "streams",
    "router",
    "mesh",
    "start",
    "rest",
    "burst",
    "repair",
    "conntrack",
    "crowd",
    "latency",
)
_SMALL_FLEET = 10


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench", description=summary)
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--samples", type=int, default=200, help="timed changes for each backend")
    parser.add_argument("--only", type=lambda text: text.split(","), default=PARTS, help=",".join(PARTS))
    parser.add_argument(
        "--konnectivity",
        type=_programs,
        metavar="FOLDER",
        help="with proxy-server and proxy-agent, to compare",
    )
    options = parser.parse_args()
    if unknown := set(options.only) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    gc.disable()  # a collection here would be timed as the contender's

    results = Results()
    if "data" in options.only:
        data_path.measure(results, options.konnectivity, options.nodes)
    run(results, set(options.only) - {"data"}, options.nodes, options.samples)
    if vars(options) | {"konnectivity": None} == vars(parser.parse_args([])):
        results.publish()
        print(f"\nWrote {PAGE.name} and its plot.")
    print("\nMissed: " + ("; ".join(results.missed) or "no goal"))


def _programs(text: str) -> Path:
    folder = Path(text).resolve()
    for name in ("proxy-server", "proxy-agent"):
        if not (folder / name).is_file():
            raise argparse.ArgumentTypeError(f"{folder} has no {name}")
    return folder


def run(results: Results, parts: set[str], count: int, samples: int) -> None:
    if "connect" in parts:
        connect.measure(results, count)
    if "remote" in parts:
        connect.measure_remote(results, count)
    if "scale" in parts:
        scale.measure(results, count, samples // 2)
    if "plan" in parts:
        planning.measure(results, count)
    if "gateways" in parts:
        gateways.measure(results, samples // 4)
        gateways.measure_at_scale(results, count, samples // 20)
    if "steady" in parts:
        gateways.measure_steadiness(results, 300)
    if "streams" in parts:
        streams.measure(results, samples)
    if "router" in parts:
        router.measure(results, samples // 4)
    if parts <= set(PARTS[: PARTS.index("mesh")]):
        return
    with Lab() as lab:
        api = ApiServer(lab.host("api"), f"--service-cluster-ip-range={kube_proxy.SERVICE_RANGE}")
        if "mesh" in parts:
            mesh.measure(results, api, count // 5)
        api.add_nodes(map(fleet_node, range(_SMALL_FLEET)))
        if "start" in parts:
            footprint.measure_start(results, api, _SMALL_FLEET, has_goals=False)
        api.add_nodes(map(fleet_node, range(_SMALL_FLEET, count)))
        if "start" in parts:
            footprint.measure_start(results, api, count, has_goals=True)
        if "rest" in parts:
            footprint.measure_rest(results, api, count, seconds=95, heartbeats=10 * samples)
        if "burst" in parts:
            burst.measure(results, api, count, count // 5)
        if "repair" in parts:
            repair.measure(results, api, count)
        if "conntrack" in parts:
            crowds.measure_conntrack(results, api, count)
        if "crowd" in parts:
            crowds.measure_host(results, api, count)
        if "latency" in parts:
            latency.measure(results, api, count, samples)


main()
