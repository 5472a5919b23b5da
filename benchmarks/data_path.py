"""What a user feels: requests through a real API server's node proxy, by each way."""

import http.client
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import calls
from benchmarks.meters import peak_mebibytes
from benchmarks.results import Results, ms
from benchmarks.ways import LARGE, PLAIN, PORT, RIVAL, RULES, SOCKET, Way, Ways
from tests.lab import ApiServer, Lab, eventually, manifests

OURS = RULES, SOCKET
_VPN = "Our OpenVPN server, on TCP"
_PROXY = f"/api/v1/nodes/http:worker:{PORT}/proxy"
_ROUNDS, _REQUESTS, _AT_ONCE = 7, 50, 10
_PATIENCE, _ALONE_SECONDS, _TOGETHER_SECONDS = 10, 1.5, 3
_MOST_MEBIBYTES = 128
_FILLING_SECONDS = 2  # for every buffer between the node and a reader that has stopped

_Figures = dict[str, float]  # by way


class _Stall(NamedTuple):
    """The time of small requests."""

    before: float
    median: float
    slowest: float  # a stall may hold up only the first


def measure(results: Results, konnectivity: Path | None, nodes: int) -> None:
    with Lab() as lab:
        made = Ways(lab)
        ways = {
            PLAIN: made.no_tunnel(),
            **dict(zip(OURS, made.wireguard(), strict=True)),
            _VPN: made.openvpn(),
        }
        ways |= {RIVAL: made.konnectivity(konnectivity)} if konnectivity else {}
        for way in ways.values():
            eventually(lambda api=way.api: _is_open(api), 60)
        idle = {name: _peak(way.near) for name, way in ways.items()}
        small = _in_turns(ways, lambda api: statistics.median(_small(api)))
        speed = _in_turns(ways, partial(_downloads, 1, _ALONE_SECONDS))
        many = partial(_downloads, _AT_ONCE, _TOGETHER_SECONDS)
        # One round of the VPN's takes as long as all of another's.
        together = _in_turns({name: way for name, way in ways.items() if name != _VPN}, many)
        together[_VPN] = many(ways[_VPN].api)
        stalled = {name: _beside_a_stalled_download(way.api) for name, way in ways.items()}
        peaks = {name: (_peak(way.near), _peak(way.far)) for name, way in ways.items()}
        _report_speed(results, small, speed, together)
        _report_stall(results, stalled)
        _report_memory(results, idle, peaks)
        ways.pop(_VPN).api.stop()  # it has no remote network
        calls.measure(results, made, ways, nodes)


def _report_speed(results: Results, small: _Figures, speed: _Figures, together: _Figures) -> None:
    headings = (
        "Way",
        "A small request",
        "A download",
        f"{_AT_ONCE} at once, together",
        "A download, of no tunnel's",
    )
    results.table("The data path, through the API server", *headings)
    for name in small:
        share = speed[name] / speed[PLAIN]
        of_plain = results.goal(f"{share:.2f}", "0.5", name != RULES or share >= 0.5)
        results.row(name, ms(small[name]), _speed(speed[name]), _speed(together[name]), of_plain)
    for name in OURS if RIVAL in small else ():
        gains = small[RIVAL] / small[name], speed[name] / speed[RIVAL], together[name] / together[RIVAL]
        cells = (
            results.goal(f"{gain:.2f}", f"{least}", gain >= least)
            for gain, least in zip(gains, (1, 2, 2), strict=True)
        )
        results.row(f"{name.partition(',')[0]}, in times as fast as Konnectivity", *cells, "")
    results.headline("A download", _versus(speed, _speed))
    results.headline(f"{_AT_ONCE} downloads at once", _versus(together, _speed))


def _report_stall(results: Results, stalled: dict[str, _Stall]) -> None:
    headings = "Median", "In times one just before", f"Slowest of {_REQUESTS}"
    results.table("A small request beside a stalled download", "Way", *headings)
    for name, (before, median, slowest) in stalled.items():
        times = results.goal(f"{median / before:,.2f}", "1.25", name not in OURS or median <= 1.25 * before)
        results.row(name, _wait(median), times, _wait(slowest))
    worst = {name: each.slowest for name, each in stalled.items()}
    results.headline("The slowest small request beside a stalled download", _versus(worst, _wait))


def _report_memory(results: Results, idle: _Figures, peaks: dict[str, tuple[float, float]]) -> None:
    headings = "In the control plane, before any request", "Its peak", "The peak at the far end"
    results.table("Memory of the data path", "Way", *headings)
    for name, (near, far) in peaks.items():
        if name != PLAIN:
            results.row(
                name,
                f"{idle[name]:.0f} MiB",
                results.goal(
                    f"{near:.0f} MiB", f"{_MOST_MEBIBYTES}", name not in OURS or near <= _MOST_MEBIBYTES
                ),
                results.goal(
                    f"{far:.0f} MiB", "the shipped limit", name not in OURS or far < _memory_limit()
                ),
            )


def _speed(megabytes: float) -> str:
    return f"{megabytes:.0f} MB/s"


def _wait(seconds: float) -> str:
    return f"No answer in {_PATIENCE} s" if seconds >= _PATIENCE else ms(seconds)


def _versus(figures: _Figures, spell: Callable[[float], str]) -> str:
    return spell(figures[SOCKET]) + (f" (Konnectivity: {spell(figures[RIVAL])})" if RIVAL in figures else "")


def _in_turns(ways: dict[str, Way], figure: Callable[[ApiServer], float]) -> dict[str, float]:
    """The medians. Taking turns spreads the machine's changes of pace over all."""
    rounds = [{name: figure(way.api) for name, way in ways.items()} for _ in range(_ROUNDS)]
    return {name: statistics.median(each[name] for each in rounds) for name in ways}


def _get(connection: http.client.HTTPConnection, name: str) -> http.client.HTTPResponse:
    connection.request("GET", f"{_PROXY}/{name}")
    return connection.getresponse()


def _is_open(api: ApiServer) -> bool:
    with closing(api.connection()) as connection:
        return _get(connection, "small").status == 200


def _small(api: ApiServer) -> list[float]:
    """The node's server closes each connection, so the API server dials for every request."""
    times: list[float] = []
    with closing(api.connection(_PATIENCE)) as connection:
        while len(times) < _REQUESTS and sum(times) < _PATIENCE:
            began = time.perf_counter()
            try:
                answer = _get(connection, "small").read()
            except TimeoutError:
                return [_PATIENCE]
            assert answer == b"hello\n", answer
            times.append(time.perf_counter() - began)
    return times


def _downloads(count: int, seconds: float, api: ApiServer) -> float:
    """In MB/s. Each is read to its end: one that is abandoned would stall Konnectivity's next."""

    def keep_downloading(_: int) -> int:
        size = 0
        with closing(api.connection()) as connection:
            while time.perf_counter() - began < seconds:
                size += _read_all(_get(connection, "large"))
        return size

    began = time.perf_counter()
    with ThreadPoolExecutor(count) as threads:
        return sum(threads.map(keep_downloading, range(count))) / (time.perf_counter() - began) / 1e6


def _read_all(response: http.client.HTTPResponse) -> int:
    buffer = bytearray(1 << 20)
    size = sum(iter(lambda: response.readinto(buffer), 0))
    assert size == LARGE, f"the download ended after {size} bytes"
    return size


def _beside_a_stalled_download(api: ApiServer) -> _Stall:
    stalls = []
    for _ in range(3):
        eventually(lambda: _is_open(api), 60)
        time.sleep(_FILLING_SECONDS)  # both follow a rest, or the second would meet colder cores
        before = statistics.median(_small(api))
        with closing(api.connection()) as connection, closing(_get(connection, "large")) as response:
            assert response.status == 200
            time.sleep(_FILLING_SECONDS)
            beside = _small(api)
            stalls.append((before, statistics.median(beside), max(beside)))
            with suppress(http.client.IncompleteRead):  # Konnectivity may end a stall by cutting it
                response.read()
    return _Stall(*map(statistics.median, zip(*stalls, strict=True)))


def _peak(pids: tuple[int, ...]) -> float:
    return sum(map(peak_mebibytes, pids))


def _memory_limit() -> int:
    """The shipped one, in MiB."""
    (gateway,) = manifests.of_kind(manifests.build("gateways/cluster"), "Deployment")
    (container,) = gateway["spec"]["template"]["spec"]["containers"]
    return int(container["resources"]["limits"]["memory"].removesuffix("Mi"))
