"""Many calls at once: admission through a real API server by each way, and streams at the socket."""

import json
import resource
import socket
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.fleet import fleet_node
from benchmarks.meters import resident_mebibytes
from benchmarks.results import Results, ms, p99
from benchmarks.ways import SOCKET, Way, Ways
from tests.lab import ApiServer, eventually
from tests.lab.webhooks import VALIDATING, CatchAll

_CLIENTS, _ROUNDS, _SECONDS = (1, 50), 5, 2
_STREAMS, _MOST_MEBIBYTES, _PORT = 2000, 30, 8443
_CALL = (
    "/api/v1/namespaces/default/secrets?dryRun=All",
    json.dumps({"metadata": {"name": "a"}}),
    {"Content-Type": "application/json"},
)


def measure(results: Results, made: Ways, ways: dict[str, Way], nodes: int) -> None:
    _hold_streams(results, made, ways[SOCKET])
    _start_webhook(made, ways[SOCKET].api)
    _time_calls(results, "Webhook calls", ways)

    # Every way shares the cores with this, and only the socket's shares a container.
    made.world.api.add_nodes(fleet_node(number + 10_000, ready=False) for number in range(nodes))
    made.socket_replica.agent.stop()
    made.socket_replica.start("--relist-period=1s").wait_ready(300)
    _time_calls(
        results, f"Webhook calls, while the socket's sidecar lists {nodes:,} nodes again and again", ways
    )


def _hold_streams(results: Results, made: Ways, way: Way) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    worker, before = made.world.workers[0], [resident_mebibytes(pid) for pid in way.near]
    with ExitStack() as stack:
        listener = stack.enter_context(worker.host.socket(socket.AF_INET))
        listener.bind(("", _PORT))
        listener.listen()
        for _ in range(_STREAMS):
            near = stack.enter_context(made.socket_replica.caller.dial(worker.address, _PORT))
            far = stack.enter_context(listener.accept()[0])
            for sender, receiver in ((near, far), (far, near)):
                sender.sendall(b"a")
                assert receiver.recv(1) == b"a"
        # One that shrinks meanwhile must not hide another's growth.
        added = sum(max(0, resident_mebibytes(pid) - old) for pid, old in zip(way.near, before, strict=True))
    results.table("Open streams at the socket", "Streams", "Add to the sidecar, its relay and wireguard-go")
    results.row(
        f"{_STREAMS:,}", results.goal(f"{added:.1f} MiB", f"{_MOST_MEBIBYTES}", added <= _MOST_MEBIBYTES)
    )


def _start_webhook(made: Ways, api: ApiServer) -> None:
    worker, identity = made.world.workers[0], api.authority.issue("web", hosts=["webhook.default.svc"])
    server = Path(__file__).with_name("webhook_server.py")
    worker.pod.spawn(sys.executable, "-I", server, _PORT, identity.certificate, identity.key)
    spec = {"clusterIP": made.world.services(worker)[0], "ports": [{"port": _PORT}]}
    api.request(
        "POST", "/api/v1/namespaces/default/services", {"metadata": {"name": "webhook"}, "spec": spec}
    )
    target = {"namespace": "default", "name": "webhook", "port": _PORT}
    CatchAll(api, target, kinds=[VALIDATING], resources=["secrets"]).install()


def _time_calls(results: Results, title: str, ways: dict[str, Way]) -> None:
    for way in ways.values():
        eventually(lambda api=way.api: _is_judged(api), 120)
    rounds = [
        {(name, clients): _calls(way.api, clients) for clients in _CLIENTS for name, way in ways.items()}
        for _ in range(_ROUNDS)
    ]
    results.table(title, "Way", *(each for count in _CLIENTS for each in (f"A second, from {count}", "p99")))
    for name in ways:
        cells = []
        for clients in _CLIENTS:
            runs = [each[name, clients] for each in rounds]
            rate = statistics.median(len(times) for times in runs) / _SECONDS
            cells += f"{rate:,.0f}", ms(p99([seconds for times in runs for seconds in times]))
        results.row(name, *cells)


def _is_judged(api: ApiServer) -> bool:
    with closing(api.connection()) as connection:
        connection.request("POST", *_CALL)
        return "judged" in connection.getresponse().getheader("Warning", "")


def _calls(api: ApiServer, clients: int) -> list[float]:
    """The time of each."""

    def keep_calling(connection) -> list[float]:
        times = []
        while (began := time.perf_counter()) < end:
            connection.request("POST", *_CALL)
            response = connection.getresponse()
            answer = response.read()
            times.append(time.perf_counter() - began)
            assert "judged" in response.getheader("Warning", ""), answer
        return times

    with ExitStack() as stack, ThreadPoolExecutor(clients) as threads:
        connections = [stack.enter_context(closing(api.connection())) for _ in range(clients)]
        end = time.perf_counter() + _SECONDS
        return [seconds for times in threads.map(keep_calling, connections) for seconds in times]
