"""Asking the sidecars for their public keys. So they need no right in the seed, and nothing is stored."""

import asyncio
import os
import time
from collections.abc import Callable, Iterable, Mapping
from itertools import islice

from kubeletdnat.cluster.api.failures import decode_or
from kubeletdnat.cluster.pods import ANSWER_PATH, Answer, Pod
from kubeletdnat.errors import FailureLog
from kubeletdnat.plan.seed import Sidecar
from kubeletdnat.plan.topology import is_key

_MOST_AT_ONCE, _MOST_BYTES, _TIMEOUT = 128, 4096, 2.0
_SHORTEST_PAUSE, _LONGEST_PAUSE, _LONGEST_START = 0.1, 30.0, 10.0
# After a handshake for no known key, so many pods are asked again in each period, and each only so often.
_DOUBTED, _DOUBT_PERIOD, _LEAST_REST = 16, 0.15, 0.3
_PULSE = 30.0
_UNASKED, _LATE = "not asked yet", "no answer in time"


def read_answer(known: Sidecar, response: bytes) -> Sidecar:
    head, _, body = response.partition(b"\r\n\r\n")
    status, answer = head.split(maxsplit=2)[1:2], decode_or(Answer(), body)
    if status == [b"200"] and is_key(answer.public_key) and 0 < answer.listen_port < 65536:
        return Sidecar(known.pod, answer.public_key, answer.listen_port, answer.unreached)
    return Sidecar(known.pod) if status == [b"404"] else known._replace(silence="its answer holds no key")


async def ask(known: Sidecar, turns: asyncio.Semaphore) -> Sidecar:
    """One that does not answer keeps its key, since the kernel's WireGuard outlives a sidecar."""
    try:
        async with turns, asyncio.timeout(_TIMEOUT):
            reader, writer = await asyncio.open_connection(str(known.pod.addresses[0]), known.pod.port)
            try:
                writer.write(f"GET {ANSWER_PATH} HTTP/1.0\r\n\r\n".encode())
                return read_answer(known, await reader.readexactly(_MOST_BYTES))
            except asyncio.IncompleteReadError as shorter:
                return read_answer(known, shorter.partial)
            finally:
                writer.transport.abort()
    except OSError as error:
        return known._replace(silence=os.strerror(error.errno) if error.errno else _LATE)


def is_a_replica(pod: Pod) -> bool:
    return bool(pod.control_plane and pod.addresses)


async def ask_once(pods: Iterable[Pod]) -> dict[str, Sidecar]:
    turns = asyncio.Semaphore(_MOST_AT_ONCE)
    answers = await asyncio.gather(*(ask(Sidecar(pod), turns) for pod in filter(is_a_replica, pods)))
    return {each.pod.name: each for each in answers}


class Inquiry:
    """It asks a pod whenever that changes, and until it answers. `run` needs a thread."""

    def __init__(self, deliver: Callable[[Mapping[str, Sidecar | None]], None]) -> None:
        """The first delivery waits for the first answers, so that a new router is not ready too soon."""
        self._deliver, self._loop = deliver, asyncio.new_event_loop()
        self._known: dict[str, Sidecar] = {}
        self._asked_at: dict[str, float] = {}  # the longest ago first
        self._asking: dict[str, asyncio.Task[None]] = {}
        self._silent_since: dict[str, float] = {}
        # Apart, so that the pods of a lost zone do not hold up their heirs.
        self._turns_of_new, self._turns_of_old = (asyncio.Semaphore(_MOST_AT_ONCE) for _ in range(2))
        self._is_listed, self._has_begun, self._doubt_at = asyncio.Event(), False, 0.0

    def hear(self, changes: Mapping[str, Pod | None]) -> None:
        """From any thread."""
        self._loop.call_soon_threadsafe(self._follow, changes)

    def doubt(self) -> None:
        """From one other thread. A sidecar may have a new key before its pod's status shows a restart."""
        if self._doubt_at <= (now := time.monotonic()):
            self._doubt_at = now + _DOUBT_PERIOD
            self._loop.call_soon_threadsafe(self._ask_some_again)

    def run(self, alive: Callable[[float], None]) -> None:
        self._loop.run_until_complete(self._run(alive))

    async def _run(self, alive: Callable[[float], None]) -> None:
        await self._is_listed.wait()
        deadline, failures = time.monotonic() + _LONGEST_START, FailureLog("waiting for a sidecar's answer")
        while True:
            silences = {each.silence for each in self._known.values()}
            if _LATE in silences and silences <= {_LATE, _UNASKED}:  # so a rollout of routers halts
                failures.failed("every question times out; look for a NetworkPolicy")
            elif _UNASKED not in silences or deadline < time.monotonic():
                break
            await asyncio.sleep(0.02)
        self._has_begun = True
        self._deliver(self._known.copy())
        while True:
            alive(3 * _PULSE)
            await asyncio.sleep(_PULSE)

    def _follow(self, changes: Mapping[str, Pod | None]) -> None:
        self._is_listed.set()
        for name, pod in changes.items():
            self._stop_asking(name)
            self._silent_since.pop(name, None)
            if not (pod and is_a_replica(pod)):
                self._tell(name, None)
                continue
            old = self._known.get(name)
            self._tell(
                name,
                old._replace(pod=pod) if old and old.pod.uid == pod.uid else Sidecar(pod, silence=_UNASKED),
            )
            self._asking[name] = self._loop.create_task(self._keep_asking(name))

    def _ask_some_again(self) -> None:
        for name, asked_at in list(islice(self._asked_at.items(), _DOUBTED)):
            if asked_at + _LEAST_REST <= time.monotonic():
                self._stop_asking(name)
                self._asking[name] = self._loop.create_task(self._keep_asking(name))

    def _stop_asking(self, name: str) -> None:
        self._asked_at.pop(name, None)
        if asking := self._asking.pop(name, None):
            asking.cancel()

    async def _keep_asking(self, name: str) -> None:
        while True:
            known = self._known[name]
            turns = self._turns_of_old if known.key or known.silence == _LATE else self._turns_of_new
            self._tell(name, sidecar := await ask(known, turns))
            self._asked_at[name] = now = time.monotonic()
            if not sidecar.silence:
                break
            silence = now - self._silent_since.setdefault(name, now)
            await asyncio.sleep(min(max(_SHORTEST_PAUSE, silence / 10), _LONGEST_PAUSE))
            del self._asked_at[name]
        self._silent_since.pop(name, None)
        del self._asking[name]

    def _tell(self, name: str, sidecar: Sidecar | None) -> None:
        if sidecar == self._known.get(name):
            return
        if sidecar:
            self._known[name] = sidecar
        else:
            del self._known[name]
        if self._has_begun:
            self._deliver({name: sidecar})
