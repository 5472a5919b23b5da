"""What the rules add to a new connection."""

import json
import socket
import statistics
import struct
import time
from ipaddress import IPv4Address

from benchmarks.fleet import contiguous, make_pod, scattered
from benchmarks.results import Results
from tests.lab import ACCESS_V4, BACKENDS, KUBELET_PORT, Host, Kubermatic, Lab, node

_GOALS = {"nftables": 1.5, "iptables-nft": 2.0}
_ROUNDS, _CONNECTS = 40, 100
_NO_LINGER = struct.pack("ii", 1, 0)


class Path:
    """A pod, a listener beyond its tunnel, and the address to dial."""

    def __init__(self, lab: Lab, address: str) -> None:
        self.pod, far = make_pod(lab, None)
        self.address = address
        self.times: list[float] = []
        self._listener = far.socket(socket.AF_INET)
        self._listener.bind(("0.0.0.0", KUBELET_PORT))
        self._listener.listen()
        self._listener.settimeout(5)
        lab.defer(self._listener.close)

    def time_connects(self) -> None:
        """The kernel completes the handshake inside the call, so nothing else is timed."""
        with self.pod.namespaces.network():
            for _ in range(_CONNECTS):
                with socket.socket() as client:
                    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
                    began = time.perf_counter()
                    client.connect((self.address, KUBELET_PORT))
                    self.times.append(time.perf_counter() - began)
                    accepted, _ = self._listener.accept()
                accepted.close()


def measure(results: Results, count: int) -> None:
    with Lab() as lab:
        bare = Path(lab, "10.254.0.1")
        bare.pod.ip(f"route add {ACCESS_V4} dev tun0")
        paths = {}
        for shape in (contiguous, scattered):
            nodes = [node(f"node-{n}", shape(n), scattered(count + n)) for n in range(count)]
            # A chain is walked in the order of its text, and a tree in that of its numbers.
            dialled = [entry["address"] for each in nodes for entry in each["status"]["addresses"][:1]]
            for backend in BACKENDS:
                path = paths[backend, shape.__name__] = Path(lab, max(dialled, key=IPv4Address))
                _program(path.pod, nodes, backend)
            path = paths["Kubermatic's chain", shape.__name__] = Path(lab, max(dialled))
            Kubermatic(path.pod).sync(nodes)
            path.pod.ip(f"route add {ACCESS_V4} dev tun0")
        for _ in range(_ROUNDS):  # interleaved, so that all meet the same weather
            for path in (bare, *paths.values()):
                path.time_connects()

    baseline = statistics.median(bare.times)
    title = f"A connect to the last of {count:,} nodes, in times the {baseline * 1e6:.1f} µs with no NAT"
    results.table(title, "Rules", "Contiguous addresses", "Scattered addresses")
    for name in dict.fromkeys(name for name, _ in paths):
        ratios = [
            statistics.median(paths[name, shape].times) / baseline for shape in ("contiguous", "scattered")
        ]
        goal = _GOALS.get(name)
        results.row(
            name, *(results.goal(f"{r:.2f}", f"{goal}", r <= goal) if goal else f"{r:.2f}" for r in ratios)
        )


def _program(pod: Host, nodes: list[object], backend: str) -> None:
    flags = ["--node-access-network", ACCESS_V4, "--backend", backend, "--nodes", "-"]
    assert "problem" not in pod.kubeletdnat("reconcile", *flags, input=json.dumps(nodes)).stdout
