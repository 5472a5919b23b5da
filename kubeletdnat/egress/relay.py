"""The relay's process. It takes calls at the socket, and ends when the sidecar stops feeding it."""

import asyncio
import bisect
import json
import os
import pickle
import resource
import socket
import sys
import time
from contextlib import suppress

from kubeletdnat.egress import protocol
from kubeletdnat.egress.dialler import Call, Dialler
from kubeletdnat.egress.protocol import RefusalError, Request, Result, Tally
from kubeletdnat.egress.stream import Pipes, Stream
from kubeletdnat.plan.ways import Kind

# An API server keeps about one to each kubelet, and Kubernetes allows 5,000 of those.
MOST_CALLS = 10_000
# Besides those, this many may be sending their requests.
_MOST_UNREAD = 256
_SECONDS_TO_ASK = 2.0
_SOCKET_BYTES = 1 << 20  # the kernel's limit may make it less


def empty_tally() -> Tally:
    return Tally(
        calls=0,
        retries=0,
        streams=0,
        results={kind: dict.fromkeys(Result, 0) for kind in Kind},
        buckets={kind: [0] * (len(protocol.BUCKETS) + 1) for kind in Kind},
        seconds=dict.fromkeys(Kind, 0.0),
        last_refusal="",
    )


class Relay:
    def __init__(self, listener: socket.socket, dialler: Dialler) -> None:
        self._listener, self._dialler, self._loop = listener, dialler, asyncio.get_running_loop()
        self._pipes, self._calls = Pipes(), 0
        self._unread: dict[socket.socket, None] = {}  # the oldest first
        self._tasks: set[asyncio.Task[None]] = set()
        _, descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
        # Each has two sockets, and a pipe while its reader has stopped.
        self._most_calls = min(MOST_CALLS, (descriptors - 2 * _MOST_UNREAD) // 4)
        self._tally = empty_tally()
        listener.setblocking(False)
        self._loop.add_reader(listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            near, _ = self._listener.accept()
        except OSError:  # with no descriptor to spare, we must not spin
            self._loop.remove_reader(self._listener.fileno())
            self._loop.call_later(0.05, self._loop.add_reader, self._listener.fileno(), self._accept)
            return
        near.setblocking(False)
        self._unread[near] = None
        if len(self._unread) > _MOST_UNREAD:  # so idle ones lock nobody out
            del self._unread[oldest := next(iter(self._unread))]
            oldest.shutdown(socket.SHUT_RD)
        self._tasks.add(task := self._loop.create_task(self._serve(near)))
        task.add_done_callback(self._tasks.discard)

    async def _serve(self, near: socket.socket) -> None:
        call, is_counted, began = Call(), True, time.monotonic()
        try:
            request = await self._read(near)
            if not request.host:
                near.send(protocol.ESTABLISHED + json.dumps(self._tally).encode())
                return near.close()
            call, is_counted = Call(request.host, request.port), not request.is_ours
            self._tally["calls"] += is_counted
            await self._open(near, call, request.early)
            result = Result.CONNECTED
        except RefusalError as refusal:
            result = refusal.result
            with suppress(OSError), near:
                near.send(refusal.response())
            if is_counted and result in (Result.BAD_REQUEST, Result.UNMAPPED, Result.TOO_MANY):
                self._tally["last_refusal"] = (
                    f"{call.host}:{call.port}: {refusal}" if call.host else str(refusal)
                )
        except OSError:  # the caller has gone
            return near.close()
        return self._count(call, result, time.monotonic() - began) if is_counted else None

    async def _read(self, near: socket.socket) -> Request:
        data = b""
        try:
            async with asyncio.timeout(_SECONDS_TO_ASK):
                while not (request := protocol.parse_request(data)):
                    if not (piece := await self._loop.sock_recv(near, protocol.LONGEST_HEAD)):
                        raise RefusalError(Result.BAD_REQUEST, "the request is cut short, or was too slow")
                    data += piece
        except TimeoutError:
            raise RefusalError(
                Result.BAD_REQUEST, f"no whole request came in {_SECONDS_TO_ASK:g} s"
            ) from None
        finally:
            self._unread.pop(near, None)
        return request

    async def _open(self, near: socket.socket, call: Call, early: bytes) -> None:
        if self._calls >= self._most_calls:
            raise RefusalError(
                Result.TOO_MANY, f"{self._most_calls} connections are open, which is the limit"
            )
        self._calls += 1
        try:
            far = await self._dialler.dial(call)
        except RefusalError:
            self._calls -= 1
            raise
        self._tally["streams"] += 1
        stream = Stream(self._loop, self._pipes, near, far, self._closed)
        try:
            near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
            near.send(protocol.ESTABLISHED)
            if early:
                far.sendall(early)
        except OSError:
            stream.close()

    def _closed(self) -> None:
        self._calls -= 1
        self._tally["streams"] -= 1

    def _count(self, call: Call, result: Result, seconds: float) -> None:
        tally = self._tally
        tally["retries"] += call.retries
        tally["results"][call.kind][result] += 1
        tally["buckets"][call.kind][bisect.bisect_left(protocol.BUCKETS, seconds)] += 1
        tally["seconds"][call.kind] += seconds


async def main(listener: socket.socket, feed: socket.socket, interface: str) -> None:
    dialler = Dialler(interface)
    Relay(listener, dialler)
    reader, _writer = await asyncio.open_unix_connection(sock=feed)
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            size = int.from_bytes(await reader.readexactly(4))
            dialler.follow(*pickle.loads(await reader.readexactly(size)))  # only our parent holds the feed
            await asyncio.sleep(0)  # calls go between two parts
    os._exit(0)


if __name__ == "__main__":
    _, listening, fed, tunnel = sys.argv
    asyncio.run(main(socket.socket(fileno=int(listening)), socket.socket(fileno=int(fed)), tunnel))
