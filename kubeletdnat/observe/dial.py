"""A real TCP connect to a kubelet, and what became of it on its way."""

import errno
import os
import select
import socket
from enum import StrEnum
from typing import NamedTuple

from chains.addresses import SOCKET_FAMILY, Address, Destination, parse_address
from chains.conntrack import Conntrack
from kubeletdnat.config import CONTROL_PLANE, GATEWAY
from kubeletdnat.host.netlink import Netlink
from kubeletdnat.plan.whole import Plan


class Verdict(StrEnum):
    REACHED = "reached"
    WRONG_PATH = "wrong-path"
    REFUSED = "refused"
    NO_ANSWER = "no-answer"


class Call(NamedTuple):
    """A connect to make, and what should happen to it."""

    node: str
    destination: Destination
    sent_to: Address  # once translated
    through: str | None  # the interface that it must leave by, if that is ours to say


class Result(NamedTuple):
    verdict: Verdict
    detail: str


def calls_to(name: str, plan: Plan) -> list[Call]:
    """How this role reaches the node's kubelet, in each family."""
    config, outcome = plan.config, plan.outcome(name)
    port = outcome.wish.port or config.default_port
    calls = []
    for access in outcome.access:
        target = next(target for target in outcome.wish.targets if target.version == access.version)
        if config.role == CONTROL_PLANE:
            keys = [
                key
                for key in outcome.translations
                if key.port == port and key.address.version == access.version
            ]
            keys.sort(key=lambda key: key.address != target)
            calls += [Call(name, key, access, config.interface) for key in keys[:1]]
        elif config.role == GATEWAY or name == config.node_name:
            calls.append(Call(name, Destination(target, port), target, None))
        else:
            calls.append(Call(name, Destination(access, port), access, config.interface))
    return calls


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
        if self._socket and self._error == errno.EINPROGRESS:
            poll = select.poll()
            poll.register(self._socket, select.POLLOUT)
            if poll.poll(max(0.0, seconds) * 1000):
                self._error = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        return self._error != errno.EINPROGRESS

    def finish(self, netlink: Netlink, conntrack: Conntrack) -> Result:
        """An answer proves little: the kubelet may have another way, or a stranger the same address."""
        try:
            if self.call.through and (detour := self._detour(netlink, conntrack)):
                answered = "answered" if self._error == 0 else "was dialled"
                return Result(Verdict.WRONG_PATH, f"{self.call.destination} {answered}, but {detour}")
        finally:
            if self._socket:
                self._socket.close()
        way = f"{self.call.destination}"
        if self.call.sent_to != self.call.destination.address:
            way += f", translated to {self.call.sent_to}"
        if self.call.through:
            way += f", through {self.call.through}"
        if self._error == 0:
            return Result(Verdict.REACHED, f"connected to {way}")
        if self._error == errno.ECONNREFUSED:
            return Result(Verdict.REFUSED, f"connection refused at {way}")
        cause = "" if self._error == errno.EINPROGRESS else f" ({os.strerror(self._error)})"
        return Result(Verdict.NO_ANSWER, f"no answer from {way}{cause}")

    def _detour(self, netlink: Netlink, conntrack: Conntrack) -> str:
        """How the connection strayed from its path, if it did."""
        call = self.call
        if not self._socket:
            return ""
        host, port, *_ = self._socket.getsockname()
        source = parse_address(host)
        tracked = conntrack.look_up(Destination(source, port), call.destination) if source and port else None
        if tracked is None and self._error != 0:
            return ""  # it never left, or was refused and forgotten
        sent_to = tracked.sent_to if tracked else call.destination
        if sent_to != Destination(call.sent_to, call.destination.port):
            return (
                "it was not translated" if sent_to == call.destination else f"it was translated to {sent_to}"
            )
        way = netlink.way_to(call.sent_to)
        link = netlink.link(way.link) if way else None
        if link and link.name != call.through:
            return f"it left by {link.name}, not {call.through}"
        if link and tracked and (own := netlink.addresses(link)) and tracked.sent_from.address not in own:
            return f"its source {tracked.sent_from.address} is not an address of {link.name}"
        return ""
