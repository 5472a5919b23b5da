"""The clients in the replicas: connects and one long stream on each path, each loss laid to a fault."""

import itertools
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from tests.lab import KUBELET_PORT, Stream
from tests.lab.mesh import Replica, Worker

from ..end import DEADLINE
from ..report import CUT_SHORT, DELAYED, FAILED, RESET
from ..traffic import TOTAL_RETRANSMITS, Ledger, Target

_PERIOD = 0.15
_MOST_WAITING = 4
# An API server's. Nothing else can tell a connection that only listens that its gateway has forgotten it.
_KEEPALIVE = 30
# Among the kernel's usual ones, as an API server's are. Each target has a cycle, or they would recur soon.
CLIENT_PORTS = range(32_768, 50_000)
_ports: dict[Target, Iterator[int]] = {}
_paths = itertools.count()


class Outage(NamedTuple):
    """Gathers what befell one path. Whether it is excused is judged when it ends."""

    counts: Counter[str]
    details: dict[str, str]


class Path:
    """From one replica to one node."""

    def __init__(self, replica: Replica, worker: Worker, targets: list[Target], ledger: Ledger) -> None:
        self.replica, self.worker, self.targets, self._ledger = replica, worker, targets, ledger
        self._outage: Outage | None = None
        self._streams_outage: Outage | None = None
        self._stream: Stream | None = None
        for target in targets:
            _ports.setdefault(target, itertools.cycle(CLIENT_PORTS))
        self._stream_targets = itertools.cycle(targets[next(_paths) % len(targets) :] + targets)
        self._connects: list[Future[None]] = []
        self._lock, self._streaming, self._noting = threading.Lock(), threading.Lock(), threading.Lock()
        self._stopping = threading.Event()
        self._threads = ThreadPoolExecutor(2 + _MOST_WAITING + len(targets))
        self._loops: list[Future[None]] = []
        # A SYN every second ends the wait for a delayed connect sooner.
        with suppress(FileNotFoundError):  # before Linux 6.5
            replica.host.sysctl("net.ipv4.tcp_syn_linear_timeouts", DEADLINE)
        replica.host.sysctl("net.ipv4.tcp_syn_retries", DEADLINE)

    def __str__(self) -> str:
        return f"{self.replica.name} to {self.worker.name}"

    def start(self) -> None:
        self._loops = [self._threads.submit(loop) for loop in (self._keep_connecting, self._keep_echoing)]

    def close(self) -> None:
        self._stopping.set()
        for loop in self._loops:
            loop.result()
        self.finish_connects()
        self._threads.shutdown()
        if self._stream:
            self._stream.close()

    def begin_outage(self) -> None:
        """Earlier connects end first, so that none can hide in it."""
        with self._streaming, self._lock:
            self._outage = self._streams_outage = Outage(Counter(), {})
        self.finish_connects()

    def end_outage(self) -> None:
        """For the connects that begin from now on."""
        with self._lock:
            self._outage = None

    def outcome(self) -> Outage:
        """Waits for the connects of the outage, and for one more echo."""
        self.finish_connects()
        with self._streaming:
            self._echo()
            outage, self._streams_outage = self._streams_outage, None
        return outage

    def end_stream(self) -> None:
        """After one more echo. The next opens once there is no outage."""
        with self._streaming:
            self._echo()
            if stream := self._stream:
                stream.close()
            self._stream = None

    def try_everything(self) -> None:
        for loop in self._loops:
            if loop.done():
                loop.result()
        with self._lock:
            self._connects += [self._threads.submit(self._call, each, self._outage) for each in self.targets]
        self._exchange()
        self.finish_connects()

    def finish_connects(self) -> None:
        with self._lock:
            begun = list(self._connects)
        for connect in begun:
            connect.result()

    def _keep_connecting(self) -> None:
        targets = itertools.cycle(self.targets)
        while not self._stopping.wait(_PERIOD):
            with self._lock:
                # One that has raised an error stays, for `finish_connects` to find.
                self._connects = [each for each in self._connects if not each.done() or each.exception()]
                if len(self._connects) < _MOST_WAITING:
                    self._connects.append(self._threads.submit(self._call, next(targets), self._outage))

    def _keep_echoing(self) -> None:
        while not self._stopping.wait(2 * _PERIOD):
            self._exchange()

    def _exchange(self) -> None:
        with self._streaming:
            if not (self._stream or self._streams_outage):
                self._stream = self._connect(next(self._stream_targets), None)
            self._echo()

    def _echo(self) -> None:
        if not self._stream:
            return
        began = time.monotonic()
        if self._stream.echoes(2048, DEADLINE):
            self._ledger.count("echoes")
            return
        hung = time.monotonic() - began >= DEADLINE
        self._note(
            "stream hung" if hung else RESET, f"the stream to {self._stream.answer}", self._streams_outage
        )
        self._stream.close()
        self._stream = None

    def _call(self, target: Target, outage: Outage | None) -> None:
        if stream := self._connect(target, outage):
            stream.close()

    def _connect(self, target: Target, outage: Outage | None) -> Stream | None:
        self._ledger.count("connects in an outage" if outage else "connects")
        client = self.replica.host.socket(socket.AF_INET6 if ":" in target.dialled else socket.AF_INET)
        port, loss = next(_ports[target]), FAILED
        detail = f"{target.dialled} from port {port}"
        try:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE)
            client.bind(("", port))
            client.settimeout(DEADLINE)
            client.connect((target.dialled, KUBELET_PORT))
            info = client.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, TOTAL_RETRANSMITS.size)
            if TOTAL_RETRANSMITS.unpack(info) != (0,):
                self._note(DELAYED, detail, outage)
            loss, detail = CUT_SHORT, f"{detail}, after its handshake"
            client.recv(1, socket.MSG_PEEK)  # an outage may hold up the greeting for longer than Stream waits
            stream = Stream(client)
        except OSError as error:
            client.close()
            # A reset before the handshake is a refusal. These mean that it had opened before we woke.
            if isinstance(error, ConnectionResetError | ConnectionAbortedError):
                loss = CUT_SHORT
            self._note(
                "connect hung" if isinstance(error, TimeoutError) else loss, f"{detail}: {error!r}", outage
            )
            return None
        self._ledger.check_answer(target, stream)
        return stream

    def _note(self, what: str, detail: str, outage: Outage | None) -> None:
        if outage is None:
            self._ledger.failed(what, f"{self}, {detail}", None)
            return
        with self._noting:
            outage.counts[what] += 1
            outage.details[what] = detail
