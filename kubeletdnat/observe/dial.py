"""Real TCP connects, and what became of each on its way."""

import errno
import os
import select
import socket
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from enum import StrEnum
from typing import NamedTuple

from chains.addresses import SOCKET_FAMILY, Address, Destination, parse_address
from chains.conntrack import Conntrack
from kubeletdnat.config.twins import are_twins
from kubeletdnat.egress import protocol
from kubeletdnat.host.netlink import Netlink
from kubeletdnat.plan.calls import Call
from kubeletdnat.plan.network import Link

CONNECTS_PER_SECOND = 20
# Long enough for one lost SYN.
TIMEOUT = 2.5
# TCP's states while our FIN awaits its acknowledgement: FIN_WAIT1, LAST_ACK and CLOSING.
_UNACKNOWLEDGED = (4, 9, 11)


class Verdict(StrEnum):
    REACHED = "reached"
    WRONG_PATH = "wrong-path"
    REFUSED = "refused"
    NO_ANSWER = "no-answer"
    # Only of a Service: no flag leads to it, or it has nothing behind it.
    NOT_CARRIED = "not-carried"
    NO_BACKEND = "no-backend"


class Result(NamedTuple):
    verdict: Verdict
    detail: str

    @property
    def is_reached(self) -> bool:
        return self.verdict == Verdict.REACHED


def dial(
    calls: Iterable[Call], conntrack: Conntrack, pace: int = CONNECTS_PER_SECOND
) -> Iterator[tuple[Call, Result]]:
    """Attempts overlap, so that dead nodes do not slow the pass."""
    under_way: deque[tuple[Attempt | AttemptBySocket, float]] = deque()
    with closing(Netlink()) as netlink:
        for call in calls:
            under_way.append(
                (AttemptBySocket(call) if call.by else Attempt(call), time.monotonic() + TIMEOUT)
            )
            time.sleep(1 / pace)
            while under_way and (under_way[0][0].wait(0) or under_way[0][1] < time.monotonic()):
                attempt, _ = under_way.popleft()
                yield attempt.call, attempt.finish(netlink, conntrack)
        for attempt, deadline in under_way:
            attempt.wait(deadline - time.monotonic())
            yield attempt.call, attempt.finish(netlink, conntrack)


def is_routed_into(netlink: Netlink, link: Link | None, address: Address) -> bool:
    way = netlink.way_to(address)
    return bool(link and way and way.link == link.number)


class AttemptBySocket:
    """A call that we ask the egress socket for, as the API server does. It cannot take a wrong path."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self._socket: socket.socket | OSError
        try:
            self._socket = protocol.ask(call.by or "", str(call.destination), TIMEOUT)
        except OSError as error:
            self._socket = error

    def wait(self, seconds: float) -> bool:
        if isinstance(self._socket, OSError):
            return True
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(max(0.0, seconds) * 1000))

    def finish(self, *_: object) -> Result:
        way = f"{self.call.destination}, by the egress socket and {self.call.sent_to}"
        try:
            if isinstance(self._socket, OSError):
                raise self._socket
            with self._socket:
                if not self.wait(0):
                    return Result(Verdict.NO_ANSWER, f"no answer from {way}")
                result, reason = protocol.read_answer(self._socket)
        except OSError as error:
            return Result(Verdict.NO_ANSWER, f"cannot ask {self.call.by}: {error.strerror or error}")
        if result == protocol.Result.CONNECTED:
            return Result(Verdict.REACHED, f"connected to {way}")
        if result == protocol.Result.REFUSED:
            return Result(Verdict.REFUSED, f"{self.call.destination} refuses the connection")
        return Result(Verdict.NO_ANSWER, f"cannot connect to {way}: {reason}")


class Attempt:
    """A connect under way. The socket is writable once it has an outcome."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self._socket: socket.socket | None = None
        try:
            self._socket = socket.socket(SOCKET_FAMILY[call.destination.address.version])
            self._socket.setblocking(False)
            self._error = self._socket.connect_ex((str(call.destination.address), call.destination.port))
        except OSError as error:
            self._error = error.errno or errno.EIO

    def wait(self, seconds: float) -> bool:
        """Whether it has an outcome by then."""
        deadline = time.monotonic() + seconds
        if self._socket and self._error == errno.EINPROGRESS:
            poll = select.poll()
            poll.register(self._socket, select.POLLOUT)
            if poll.poll(max(0.0, seconds) * 1000):
                self._error = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            # We look late. A refusal has its own number, so these came after a whole handshake.
            if self._error in (errno.ECONNRESET, errno.EPIPE):
                self._error = 0
        if self._socket and self._error == 0:
            # A firewall may pass the SYN and nothing after it. Our FIN tells, and carries no data.
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
        while self._is_stalled() and time.monotonic() < deadline:
            time.sleep(0.01)
        return self._error != errno.EINPROGRESS and not self._is_stalled()

    def _is_stalled(self) -> bool:
        if not self._socket or self._error:
            return False
        return self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] in _UNACKNOWLEDGED

    def finish(self, netlink: Netlink, conntrack: Conntrack) -> Result:
        """An answer proves little: the kubelet may have another way, or a stranger the same address."""
        is_stalled = self._is_stalled()
        try:
            if self.call.through and (detour := self._detour(netlink, conntrack)):
                answered = "answers, but by the wrong path" if self._error == 0 else "takes the wrong path"
                return Result(Verdict.WRONG_PATH, f"{self.call.destination} {answered}: {detour}")
        finally:
            if self._socket:
                self._socket.close()
        _, destination, sent_to, through, _ = self.call
        if self._error == errno.ECONNREFUSED:
            return Result(Verdict.REFUSED, f"{destination} refuses the connection")
        if self._error and not netlink.way_to(sent_to):
            return Result(Verdict.NO_ANSWER, f"cannot connect to {destination}: no route leads to {sent_to}")
        if self._error not in (0, errno.EINPROGRESS):
            return Result(Verdict.NO_ANSWER, f"cannot connect to {destination}: {os.strerror(self._error)}")
        way = str(destination)
        way += "" if sent_to == destination.address else f", translated to {sent_to}"
        way += f", through {through}" if through else ""
        if is_stalled:
            return Result(Verdict.NO_ANSWER, f"nothing passes after the handshake with {way}")
        if self._error == 0:
            return Result(Verdict.REACHED, f"connected to {way}")
        return Result(Verdict.NO_ANSWER, f"no answer from {way}")

    def _detour(self, netlink: Netlink, conntrack: Conntrack) -> str:
        """How the connection strayed from its path, if it did."""
        call = self.call
        if not self._socket:
            return ""
        host, port, *_ = self._socket.getsockname()
        source = parse_address(host)
        tracked = conntrack.look_up(Destination(source, port), call.destination) if source and port else None
        # The kernel forgets a connection that is refused, or that never left. Then only its route tells.
        if tracked or self._error == 0:
            sent_to = tracked.sent_to if tracked else call.destination
            # The lane may have changed since the call was planned.
            is_right = sent_to.address == call.sent_to or are_twins(sent_to.address, call.sent_to)
            if not is_right or sent_to.port != call.destination.port:
                was = "not translated" if sent_to == call.destination else f"translated to {sent_to}"
                return f"it was {was}; it should go to {call.sent_to}"
        way = netlink.way_to(call.sent_to)
        if not (link := netlink.link(way.link) if way else None):
            # With no route a connect fails or hangs, unless something else carries it.
            is_answered = self._error in (0, errno.ECONNREFUSED)
            return f"{call.sent_to} has no route into {call.through}" if is_answered else ""
        if link.name != call.through:
            return f"it left by {link.name}, not {call.through}"
        # Policy routing by port or mark hides from the look-up above, but then the masquerade is missed.
        if tracked and (own := netlink.addresses(link)) and tracked.sent_from.address not in own:
            return f"it left from {tracked.sent_from.address}, which is not an address of {link.name}"
        return ""
