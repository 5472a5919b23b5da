"""The router among many tenants: how soon it finds a replica, what it costs, and a flood. And `fleet`."""

import contextlib
import http.client
import itertools
import json
import socket
import statistics
import time

from benchmarks.gateways import until_connected
from benchmarks.meters import peak_mebibytes, total_cpu_seconds, wait_for_log
from benchmarks.results import Results
from benchmarks.stopwatch import BareWatch
from benchmarks.ways import LARGE, PORT
from tests.lab import ApiServer, Lab, eventually
from tests.lab.mesh import PATIENCE, Replica, made_up_key
from tests.lab.routed import RoutedSeed, Tenant, handshake_for

_TENANTS, _REPLICAS, _KEYS = 20, 100, (300, 3000)
_POD_BYTES = 12_000
_ROUNDS, _DOWNLOAD_SECONDS = 9, 1.5
_FLOOD_SECONDS, _FLOOD_RATE, _FLOOD_SAMPLES = 300, 6000, 10
_MOST_MEBIBYTES, _MOST_ENTRIES = 64, 160_000
_CONTROL_PLANES, _DEAD, _HANGING = 200, 20, 20
_OWN_PORT = 444


def measure(results: Results, samples: int) -> None:
    with Lab() as lab:
        bench = _Bench(RoutedSeed(lab, ApiServer(lab.host("api"))))
        columns = [bench.with_keys(keys, samples) for keys in _KEYS]
        title = f"The router, with {_REPLICAS} real replicas"
        results.table(title, "", *(f"{keys:,} keys" for keys in _KEYS))
        for name in columns[0]:
            results.row(name, *(results.goal(*column[name]) for column in columns))
        bench.flood(results)
    _measure_fleet(results)


class _Bench:
    def __init__(self, seed: RoutedSeed) -> None:
        self.seed, (self.router,) = seed, seed.routers
        self.tenants = [seed.add_tenant(f"tenant-{n}", _REPLICAS // _TENANTS) for n in range(_TENANTS)]
        self.tenant = tenant = self.tenants[0]
        self.routed, self.direct, self.new = tenant.replicas[0], tenant.add_replica(), tenant.add_replica()
        for replica in (self.direct, self.new):
            seed.delete_pod(tenant.name, replica.name)
            tenant.replicas.remove(replica)
        self.direct.extra_flags = ["--endpoint", f"{seed.balancer.address}:{_OWN_PORT}"]
        own = f"ip daddr {seed.balancer.address} udp dport {_OWN_PORT} dnat to {self.direct.address}:7838"
        seed.balancer.host.nft(
            f"table ip lab_own {{ chain own {{ type nat hook prerouting priority dstnat; {own}; }}; }}\n"
        )
        pod = tenant.workers[0].pod
        with (pod.directory / "large").open("wb") as large:
            large.truncate(LARGE)
        pod.spawn("busybox", "httpd", "-f", "-p", PORT, "-h", pod.directory)
        self.stand_ins: list[str] = []
        seed.serve_stand_ins()
        seed.start_routers()
        for each in self.tenants:
            each.start()
        self.direct.start().wait_ready()

    def with_keys(self, keys: int, samples: int) -> dict[str, tuple[str, str, bool]]:
        """Each figure with its goal, and whether it is met."""
        more = range(len(self.stand_ins), keys - _REPLICAS)
        self.stand_ins += self.seed.add_stand_ins((f"crowd-{n // 3}" for n in more), _POD_BYTES)
        self.router.agent.stop()
        began = time.monotonic()
        start = wait_for_log(self.router.start().process, '"msg": "ready"') - began
        assert self.router.agent.metrics().value("kubeletdnat_router_pods", state="routed") == keys
        joins = [self._join() for _ in range(samples)]
        rounds = [(self._download(self.routed), self._download(self.direct)) for _ in range(_ROUNDS)]
        routed, direct = map(statistics.median, zip(*rounds, strict=True))
        rush = self._route_every_key()
        peak, median = peak_mebibytes(self.router.agent.pid), statistics.median(joins)
        return {
            "A new replica's Lease to its first connection, median": (f"{median:.2f} s", "1 s", median <= 1),
            f"The slowest of {samples}": (f"{max(joins):.2f} s", "", True),
            "A download": (f"{routed:.0f} MB/s", "", True),
            "Of one that passes no router": (f"{routed / direct:.2f}", "0.9", routed >= 0.9 * direct),
            "Every stand-in's key is called at once, until all have flows": (f"{rush:.1f} s", "", True),
            "Start to ready": (f"{start:.1f} s", "", True),
            "Peak memory": (f"{peak:.0f} MiB", f"{_MOST_MEBIBYTES}", peak <= _MOST_MEBIBYTES),
        }

    def flood(self, results: Results) -> None:
        seed, router, pid = self.seed, self.router, self.router.agent.pid
        key = made_up_key(self.stand_ins[0])
        cases = {
            "250 addresses": {"sources": 250},
            "The gateway's own address": {"sources": 1, "source": self.tenant.gateways[0].host},
        }
        headings = f"A new replica, median and slowest of {_FLOOD_SAMPLES}", f"Streams lost, of {_REPLICAS}"
        title = f"The router under {_FLOOD_RATE:,} packets a second, with {_KEYS[-1]:,} keys"
        results.table(title, "From", *headings, "Most conntrack entries", "Share of a core", "Peak memory")
        for name, source in cases.items():
            with self._streams() as streams:
                began, cpu = time.monotonic(), total_cpu_seconds(pid)
                flood, joins, entries = seed.flood(_FLOOD_SECONDS, _FLOOD_RATE, key=key, **source), [], []
                for number in range(_FLOOD_SAMPLES):
                    joins.append(self._join())
                    while time.monotonic() < began + 4 * (number + 1):
                        entries.append(int(router.host.sysctl("net.netfilter.nf_conntrack_count")))
                        time.sleep(0.1)
                lost = sum(not stream.echoes() for stream in streams)
                assert flood.running
                share = (total_cpu_seconds(pid) - cpu) / (time.monotonic() - began)
                flood.kill()
            results.row(
                name,
                results.goal(f"{statistics.median(joins):.2f} s, {max(joins):.2f} s", "5 s", max(joins) <= 5),
                results.goal(str(lost), "0", not lost),
                results.goal(f"{max(entries):,}", f"{_MOST_ENTRIES:,}", max(entries) <= _MOST_ENTRIES),
                f"{share:.0%}",
                f"{peak_mebibytes(pid):.0f} MiB",
            )

    def _join(self) -> float:
        seed, tenant, new = self.seed, self.tenant, self.new
        leases = f"/apis/coordination.k8s.io/v1/namespaces/{tenant.name}/leases"
        with contextlib.closing(BareWatch(seed.api, leases)) as watch:
            seed.add_pod(tenant.name, new.name, [new.address])
            new.start()
            while f'"{new.name}"'.encode() not in watch.read_event():
                pass
            seconds = until_connected(tenant, new, time.monotonic())
        new.agent.stop()
        new.host.kubeletdnat("cleanup")  # so that the next has another key
        seed.delete_pod(tenant.name, new.name)
        return seconds

    def _download(self, replica: Replica) -> float:
        """In MB/s."""
        began, size, buffer = time.perf_counter(), 0, bytearray(1 << 20)
        while time.perf_counter() - began < _DOWNLOAD_SECONDS:
            with contextlib.closing(http.client.HTTPConnection("pod")) as connection:
                connection.sock = replica.host.dial(self.tenant.workers[0].pod_address, PORT)
                connection.request("GET", "/large")
                response = connection.getresponse()
                size += sum(iter(lambda r=response: r.readinto(buffer), 0))
        return size / (time.perf_counter() - began) / 1e6

    @contextlib.contextmanager
    def _streams(self):
        with contextlib.ExitStack() as stack:
            yield [
                stack.enter_context(replica.host.stream(tenant.workers[0].address, timeout=PATIENCE))
                for tenant in self.tenants
                for replica in tenant.replicas
            ]

    def _route_every_key(self) -> float:
        """As when a router has gone. Each is called twice a second, from its control plane's address."""
        calls = [
            (f"203.0.113.{1 + n // 3 % 250}", 10_000 + n, handshake_for(made_up_key(address)))
            for n, address in enumerate(self.stand_ins)
        ]
        host, port = self.seed.balancer.endpoint.split(":")
        self.router.host.run("conntrack", "--delete", "--orig-src", "203.0.113.0/24", check=False)
        goal, began = self.router.handshakes("routed") + len(calls), time.monotonic()
        with self.seed.strangers.namespaces.network():
            for number, (*source, packet) in enumerate(itertools.cycle(calls)):
                if (ahead := began + number / len(calls) / 2 - time.monotonic()) > 0.002:
                    time.sleep(ahead)
                with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp:
                    udp.bind(tuple(source))
                    udp.sendto(packet, (host, int(port)))
                if number % len(calls) == 0 and self.router.handshakes("routed") >= goal:
                    break
                assert time.monotonic() < began + PATIENCE
        return time.monotonic() - began


def _measure_fleet(results: Results) -> None:
    with Lab() as lab:
        seed = RoutedSeed(lab, ApiServer(lab.host("api")))
        tenant: Tenant = seed.add_tenant("real", replicas=3)
        seed.start_routers()
        tenant.start("--probe-period=1m")
        eventually(lambda: seed.fleet().returncode, PATIENCE, equals=0)
        pods = seed.add_stand_ins((f"crowd-{n // 3}" for n in range(3 * _CONTROL_PLANES - 3)), _POD_BYTES)
        dead, hanging = pods[::15][:_DEAD], pods[::15][_DEAD : _DEAD + _HANGING]
        seed.serve_stand_ins(tenant.replicas[0].agent.metrics().text, dead, hanging)
        times = []
        for _ in range(5):
            began = time.monotonic()
            rows = json.loads(seed.fleet("--output=json").stdout)["controlPlanes"]
            times.append(time.monotonic() - began)
            states = [row["state"] for row in rows]
            assert (len(states), states.count("broken")) == (_CONTROL_PLANES, _DEAD + _HANGING), states
    results.table("`kubeletdnat fleet`", "", "Median", "Slowest of 5")
    results.row(
        f"{_CONTROL_PLANES} control planes of three replicas, with {_DEAD} pods dead and {_HANGING} hanging",
        f"{statistics.median(times):.1f} s",
        results.goal(f"{max(times):.1f} s", "5 s", max(times) < 5),
    )
