"""Ten times the fleet, from a replayed stream: etcd would need minutes to take it."""

import json
import queue
import select
import socket
import statistics
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from benchmarks.fleet import contiguous, fleet_node, make_pod
from benchmarks.meters import cpu_seconds, peak_mebibytes, start_sidecar
from benchmarks.results import Results, ms
from benchmarks.stopwatch import Announcements
from tests.lab import Host, Lab
from tests.lab.nodes import addresses

_PORT = 8001


class Replay(BaseHTTPRequestHandler):
    """Serves the server's `items` in pages, and hands over the socket of a watch."""

    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        query = {name: values[0] for name, values in parse_qs(urlsplit(self.path).query).items()}
        self.send_response(200)
        if "watch" in query:
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            self.server.watches.put(self.connection)
            self.connection.recv(1)  # until the client hangs up
            self.close_connection = True
            return
        start = int(query.get("continue", 0))
        end = start + int(query["limit"])
        metadata = {"resourceVersion": "1", "continue": str(end) if end < len(self.server.items) else ""}
        body = b'{"metadata":%b,"items":[%b]}' % (
            json.dumps(metadata).encode(),
            b",".join(self.server.items[start:end]),
        )
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


def measure(results: Results, count: int, samples: int) -> None:
    items = [json.dumps(fleet_node(number), separators=(",", ":")).encode() for number in range(10 * count)]
    small, large = (_replay(items[:size], samples) for size in (count, 10 * count))
    results.table(
        "Ten times the fleet, replayed, on nftables", "", f"{count:,} nodes", f"{10 * count:,} nodes", "Ratio"
    )
    rows = [
        ("Event sent to kernel commit, median", ms, 2),
        ("Start to ready", "{:.2f} s".format, 10),
        ("CPU to start", "{:.2f} s".format, 10),
        ("Peak memory", "{:.0f} MiB".format, 10),
    ]
    for (what, show, most), one, ten in zip(rows, small, large, strict=True):
        results.row(
            what, show(one), show(ten), results.goal(f"{ten / one:.2f}", f"{most}", ten <= most * one)
        )


def _replay(items: list[bytes], samples: int) -> tuple[float, float, float, float]:
    with Lab() as lab:
        pod, _ = make_pod(lab, None)
        with pod.namespaces.network():
            server = ThreadingHTTPServer(("127.0.0.1", _PORT), Replay)
        server.items, server.watches = items, queue.Queue()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        lab.defer(server.server_close)
        lab.defer(server.shutdown)

        sidecar, seconds = start_sidecar(
            pod, "--master", f"http://127.0.0.1:{_PORT}", "--backend", "nftables"
        )
        cpu = cpu_seconds(sidecar.pid)
        times = _time_changes(pod, server.watches.get(timeout=60), samples)
        return statistics.median(times), seconds, cpu, peak_mebibytes(sidecar.pid)


def _time_changes(pod: Host, watch: socket.socket, samples: int) -> list[float]:
    watch.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    times = []
    with closing(Announcements(pod)) as commits:
        for number in range(samples):
            node, address = fleet_node(number), contiguous(60_000 + number)
            node["metadata"]["resourceVersion"] = str(2 + number)
            node["status"]["addresses"] = addresses("moved", address)
            line = json.dumps({"type": "MODIFIED", "object": node}).encode() + b"\n"
            time.sleep(0.1)
            commits.forget()
            began = time.monotonic()
            watch.sendall(b"%x\r\n%b\r\n" % (len(line), line))
            while not commits.has_committed(address):
                assert select.select(commits.descriptors, [], [], 60)[0]
            times.append(time.monotonic() - began)
    return times
