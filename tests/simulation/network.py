"""The clock, and all that lies between a gateway and a replica."""

import heapq
import itertools
import math
import zlib
from random import Random

BALANCERS = ("random", "round-robin", "hashed")
_IDLE_FLOW = 30.0


class Clock:
    def __init__(self) -> None:
        self.now, self.numbers, self._events = 0.0, itertools.count(), []

    def after(self, seconds: float, action, *arguments) -> None:
        heapq.heappush(self._events, (self.now + seconds, next(self.numbers), action, arguments))

    def run(self, seconds: float) -> None:
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        self.now = end


class Alarm:
    """A driver's sleep, which news can cut short."""

    def __init__(self, clock: Clock, action) -> None:
        self._clock, self._action, self._due = clock, action, math.inf

    def set(self, due: float) -> None:
        if due < self._due:
            self._due = due
            self._clock.after(max(0.0, due - self._clock.now) + 1e-6, self._ring, due)

    def _ring(self, due: float) -> None:
        if due == self._due:
            self._due = math.inf
            self._action()


class Balancer:
    """With the NAT in front of it, which gives each of a gateway's flows a port."""

    def __init__(self, kind: str, replicas: list, clock: Clock, dice: Random) -> None:
        self._kind, self._replicas, self._clock, self._dice = kind, replicas, clock, dice
        self._turn, self._salt = itertools.count(), 0
        self._ports: dict[int, int] = {}
        self._targets: dict[int, tuple[object, float]] = {}
        self._ways_back: dict[int, object] = {}

    def forward(self, flow: int) -> tuple[object, int]:
        """Whom this packet reaches, and from which port."""
        now, port = (
            self._clock.now,
            self._ports.get(flow) or self._ports.setdefault(flow, next(self._clock.numbers)),
        )
        replica, used_at = self._targets.get(port, (None, -math.inf))
        if replica not in self._replicas or now - used_at > _IDLE_FLOW:
            replica = self._replicas[self._pick(port) % len(self._replicas)]
            self._ways_back.setdefault(port, replica)
        self._targets[port] = replica, now
        return replica, port

    def lets_back(self, port: int, replica: object) -> bool:
        return self._ways_back.get(port) is replica or self._targets.get(port, (None,))[0] is replica

    def forget(self, *ports: int) -> None:
        for port in ports or list(self._ways_back):
            self._targets.pop(port, None)
            self._ways_back.pop(port, None)

    def forget_ports(self) -> None:
        """The NAT does."""
        self._ports.clear()
        self.forget()

    def move_flows(self) -> None:
        """As a passthrough balancer does. Replies skip it, and so keep their way."""
        self._targets.clear()
        self._salt += 1

    def _pick(self, port: int) -> int:
        if self._kind == "hashed":
            return zlib.crc32(f"{Random(port).random()}/{self._salt}".encode())
        return next(self._turn) if self._kind == "round-robin" else self._dice.getrandbits(32)


class ApiServer:
    """It keeps Leases, and tells every member of each change."""

    def __init__(self, clock: Clock, members) -> None:
        self.leases, self.is_up = {}, True
        self._clock, self._members = clock, members

    def write(self, key: str, lease: object) -> bool:
        """None deletes it."""
        if self.is_up and self.leases.get(key) != lease:
            self.leases = {name: each for name, each in (self.leases | {key: lease}).items() if each}
            self._clock.after(0.02, self._tell)
        return self.is_up

    def expire(self, key: str) -> None:
        if not self.write(key, None):
            self._clock.after(1, self.expire, key)

    def _tell(self) -> None:
        for member in self._members():
            member.hear_leases(self.leases)
