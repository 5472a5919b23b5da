"""Checking each gateway through the tunnel.

A check is a TCP SYN to port 0 of the gateway's tunnel address. Nothing can listen there and no rule of ours
can match it, so the gateway's kernel answers with a reset. That needs no privilege, and has no rate limit.
"""

import contextlib
import errno
import math
import os
import select
import socket
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from chains.addresses import SOCKET_FAMILY, Address
from kubeletdnat.plan.gateways import GatewayPeer, Health

PERIOD = 0.25
# After a miss we ask more often, so that a verdict is both quick and sure: with a tenth of the checks
# lost, this many misses in a row come about once in years.
QUICK_PERIOD, MISSES_OF_SILENCE = 0.05, 9
_MISSES_OF_DOUBT = 3
# One that has never answered may still be looking for us. Were we to move just as it called, the connects
# that had waited for it would be reset.
_MISSES_OF_SEARCH = 40
# Just short of the kernel's own retransmit.
_LONGEST_ANSWER = 0.9


@dataclass
class Record:
    misses: int = 0  # checks sent since the last answer
    round_trip: float | None = None  # smoothed
    is_silent: bool = False


class Tally:
    """From checks and answers to verdicts. It counts checks, not time, so our own stall blames nobody."""

    def __init__(self, first_misses: int = MISSES_OF_SILENCE) -> None:
        self._first_misses = first_misses
        self.records: dict[str, Record] = {}
        self._health = Health()

    def follow(self, keys: Iterable[str]) -> None:
        self.records = {key: self.records.get(key, Record()) for key in keys}

    def sent(self, key: str) -> None:
        record = self.records[key]
        on_their_way = math.ceil(2 * (record.round_trip or 0) / QUICK_PERIOD) - 1
        most = self._first_misses if record.round_trip is None else MISSES_OF_SILENCE + max(0, on_their_way)
        record.is_silent |= record.misses >= most
        record.misses += 1

    def answered(self, key: str, seconds: float) -> None:
        if all(record.is_silent for record in self.records.values()):
            # The fault may have been ours. The one in use gets its chance to call before we move.
            for record in self.records.values():
                record.misses, record.is_silent = _MISSES_OF_DOUBT, False
        smoothed = self.records[key].round_trip
        self.records[key] = Record(0, seconds if smoothed is None else smoothed + (seconds - smoothed) / 8)

    def pause(self) -> float:
        """From one round of checks to the next."""
        waits = [record.round_trip or 0 for record in self._unanswered(1)]
        if not waits:
            return PERIOD
        return QUICK_PERIOD if self._unanswered(2) else min(PERIOD, QUICK_PERIOD + 2 * min(waits))

    def health(self) -> Health:
        """While one that used to answer is in doubt, the last verdicts stand: all may be going silent."""
        if not any(record.round_trip is not None for record in self._unanswered(_MISSES_OF_DOUBT)):
            silent = frozenset(key for key, record in self.records.items() if record.is_silent)
            heard = frozenset(key for key, record in self.records.items() if record.round_trip is not None)
            self._health = Health(heard - silent, silent)
        return self._health

    def _unanswered(self, misses: int) -> list[Record]:
        return [each for each in self.records.values() if each.misses >= misses and not each.is_silent]


class _Check(NamedTuple):
    key: str
    socket: socket.socket
    sent_at: float


class Checker:
    """One thread runs it. Any other may call `follow` and `round_trips`."""

    def __init__(self, interface: str) -> None:
        self._interface = interface
        self._tally = Tally()
        self._targets: Mapping[str, Address] = {}
        self._under_way: dict[int, _Check] = {}
        self._poll = select.poll()
        self._news = os.eventfd(0, os.EFD_CLOEXEC)
        self._poll.register(self._news, select.POLLIN)

    def follow(self, gateways: Iterable[GatewayPeer]) -> None:
        if (targets := {gateway.key: gateway.address for gateway in gateways}) != self._targets:
            self._targets = targets
            os.eventfd_write(self._news, 1)

    def round_trips(self) -> dict[str, float]:
        """Of those that answer."""
        records = self._tally.records.copy().items()
        return {key: each.round_trip for key, each in records if each.round_trip and not each.is_silent}

    def run(self, deliver: Callable[[Health], None], alive: Callable[[float], None]) -> None:
        self._tally, told = Tally(_MISSES_OF_SEARCH), Health()

        def tell() -> None:
            nonlocal told
            if (health := self._tally.health()) != told:
                deliver(told := health)

        while True:
            alive(120)
            self._round(tell)

    def run_once(self) -> Health:
        """Until there is a verdict on each, which takes about half a second for a silent one."""
        while sum(map(len, self._tally.health())) < len(self._targets):
            self._round(lambda: None)
        return self._tally.health()

    def close(self) -> None:
        for descriptor in list(self._under_way):
            self._end(descriptor)
        os.close(self._news)

    def _round(self, on_news: Callable[[], None]) -> None:
        began, targets = time.monotonic(), self._targets
        self._tally.follow(targets)
        for descriptor, check in list(self._under_way.items()):
            if check.key not in targets or began - check.sent_at > _LONGEST_ANSWER:
                self._end(descriptor)
        for key, address in targets.items():
            self._tally.sent(key)
            self._send(key, address)
        on_news()
        while (left := began + (self._tally.pause() if targets else 60) - time.monotonic()) > 0:
            for descriptor, _ in self._poll.poll(math.ceil(left * 1000)):
                if descriptor == self._news:
                    os.eventfd_read(self._news)
                    if self._targets is not targets:
                        return
                else:
                    self._hear(descriptor)
                    on_news()

    def _send(self, key: str, address: Address) -> None:
        check = socket.socket(SOCKET_FAMILY[address.version], socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        # Without our route, a stranger might answer. Kernels before 5.7 want a privilege for this.
        with contextlib.suppress(OSError):
            check.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, self._interface.encode())
        sent_at = time.monotonic()
        if check.connect_ex((str(address), 0)) == errno.EINPROGRESS:
            self._under_way[check.fileno()] = _Check(key, check, sent_at)
            self._poll.register(check, select.POLLOUT)
        else:
            check.close()

    def _hear(self, descriptor: int) -> None:
        key, check, sent_at = self._under_way[descriptor]
        if check.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == errno.ECONNREFUSED:
            self._tally.answered(key, time.monotonic() - sent_at)
        self._end(descriptor)

    def _end(self, descriptor: int) -> None:
        self._poll.unregister(descriptor)
        self._under_way.pop(descriptor).socket.close()
