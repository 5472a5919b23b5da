"""The UDP port. Only the first handshake of a flow arrives here, and the kernel carries all that follows."""

import select
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from ipaddress import ip_address
from typing import NoReturn

from chains.addresses import SOCKET_FAMILY, Destination, parse_address
from chains.errors import KernelError
from chains.flows import Flow, Flows
from kubeletdnat.errors import FailureLog, InputError
from kubeletdnat.plan.seed import INITIATION, Seed
from kubeletdnat.router.handshakes import Matcher, Result

# The option that tells which of our addresses was dialled, and where its answer has that.
_DIALLED = {
    4: (socket.IPPROTO_IP, 8, slice(8, 12)),
    6: (socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, slice(16)),
}
_BATCH, _LONGEST_SLEEP, _SLACK = 64, 30.0, 60.0


class Listener:
    def __init__(
        self, port: int, seed: Callable[[], Seed], on_unknown: Callable[[], None], on_ipv6: Callable[[], None]
    ) -> None:
        self.results = dict.fromkeys(Result, 0)
        self._port, self._seed, self._on_unknown, self._on_ipv6 = port, seed, on_unknown, on_ipv6
        self._sockets = {_bind(n, port): n for n in ((4, 6) if socket.has_dualstack_ipv6() else (4,))}
        self._flows, self._matcher = Flows(), Matcher(time.monotonic)
        self._has_routed_ipv6 = False
        # A gateway calls all the replicas that it misses on one flow, and only the first is worth a search.
        self._just_routed: deque[Flow] = deque(maxlen=8)
        self._failures = FailureLog("cannot route a handshake", repeat=60)

    def run(self, alive: Callable[[float], None]) -> NoReturn:
        poll = select.poll()
        for udp in self._sockets:
            poll.register(udp, select.POLLIN)
        while True:
            alive(_LONGEST_SLEEP + _SLACK)
            poll.poll(_LONGEST_SLEEP * 1000)
            batch = [each for udp in self._sockets for each in self._receive(udp)]
            self._matcher.follow(self._seed().holders)
            self._just_routed.clear()
            try:
                self._flows.forget_untranslated({flow for flow, _ in batch})
            except KernelError as error:
                self._failures.failed(error)
            for number, (flow, packet) in enumerate(batch):
                # When we are behind, as on a busy node, searches would make the kernel drop the easy ones.
                self.results[self._route(flow, packet, may_search=len(batch) < _BATCH or number == 0)] += 1

    def _receive(self, udp: socket.socket) -> Iterator[tuple[Flow, bytes]]:
        *_, where = _DIALLED[self._sockets[udp]]
        with suppress(BlockingIOError):
            for _ in range(_BATCH):
                packet, [(*_, info)], _, (host, port, *_) = udp.recvmsg(INITIATION.size + 1, 64)
                if caller := parse_address(host):
                    dialled = Destination(ip_address(info[where]), self._port)
                    yield Flow(Destination(caller, port), dialled), packet

    def _route(self, flow: Flow, packet: bytes, *, may_search: bool) -> Result:
        if flow in self._just_routed:
            return Result.REPEATED
        family = flow.caller.address.version
        callee = self._matcher.find(packet, flow.caller.address, may_search=may_search)
        if isinstance(callee, Result):
            self._on_unknown()
            return callee
        if not (address := next((each for each in callee.pod.addresses if each.version == family), None)):
            self._failures.failed(f"{callee.pod.name} is called over IPv{family}, and has no such address")
            return Result.FAILED
        if family == 6 and not self._has_routed_ipv6:
            self._has_routed_ipv6 = True
            self._on_ipv6()
        try:
            if not self._flows.translate(flow, Destination(address, callee.port), callee.tag, packet):
                return Result.REPEATED
        except (KernelError, OSError) as error:
            self._failures.failed(error)
            return Result.FAILED
        self._just_routed.append(flow)
        return Result.ROUTED


def _bind(family: int, port: int) -> socket.socket:
    udp = socket.socket(SOCKET_FAMILY[family], socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    level, option, _ = _DIALLED[family]
    udp.setsockopt(level, option, 1)
    if family == 6:
        udp.setsockopt(level, socket.IPV6_V6ONLY, 1)
    try:
        udp.bind(("", port))
    except OSError as error:
        raise InputError(
            f"cannot listen on UDP {port}: {error.strerror}; choose another --listen-port"
        ) from None
    # Only now, or a second router could bind it too. It lets us send in the name of a caller with our port.
    udp.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return udp
