"""Connecting a call through the tunnel, by whatever way the plan has for it at each moment."""

import asyncio
import errno
import os
import socket
from collections.abc import Mapping

from chains.addresses import SOCKET_FAMILY, Address, parse_address, spell
from kubeletdnat.egress.protocol import RefusalError, Result
from kubeletdnat.plan import ways
from kubeletdnat.plan.ways import Entry, Key, Kind, Outlook, Way
from kubeletdnat.wireguard import consultation

# Under a webhook's usual 10 s, so that our reason is the one that its caller reads.
PATIENCE = 8.0
_RETRY_PAUSE = 0.1
# As the API server's own dials have it.
_KEEPALIVE_SECONDS = 30
_OPTIONS = (
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _KEEPALIVE_SECONDS),
)


class Call:
    __slots__ = ("host", "kind", "port", "retries")

    def __init__(self, host: str = "", port: int = 0) -> None:
        self.host, self.port, self.kind, self.retries = host, port, Kind.NONE, 0


class Dialler:
    def __init__(self, interface: str) -> None:
        self._interface, self._loop = interface, asyncio.get_running_loop()
        self._entries: dict[Key, Entry] = {}
        self._outlook = Outlook()
        self._waiting: set[asyncio.Future[None]] = set()

    def follow(self, changes: Mapping[Key, Entry | None], outlook: Outlook | None) -> None:
        """A long change comes in parts, and only the last has the outlook."""
        for key, entry in changes.items():
            if entry is None:
                self._entries.pop(key, None)
            else:
                self._entries[key] = entry
        if outlook:
            self._outlook = outlook
            for waiter in self._waiting:
                _wake(waiter)

    async def dial(self, call: Call) -> socket.socket:
        """Raises RefusalError. While the tunnel starts or fails over, the call waits."""
        try:
            async with asyncio.timeout(PATIENCE):
                while not (far := await self._try(call)):
                    await self._news(_RETRY_PAUSE)
                return far
        except TimeoutError:
            outlook = self._outlook
            why = outlook.trouble if outlook.is_listed else "the sidecar has yet to list the Nodes"
            reason = f"no answer through the tunnel in {PATIENCE:g} s" + (f": {why}" if why else "")
            raise RefusalError(Result.NO_ANSWER, reason) from None

    async def _try(self, call: Call) -> socket.socket | None:
        while True:
            way, gateway = course = self._course(call)
            call.kind = way.kind
            if way.needs_look_up and gateway:
                try:
                    call.host = await self._look_up(call.host, gateway)
                except OSError:  # it is starting, busy or gone
                    return None
            elif way.needs_look_up and self._outlook.is_listed and not self._outlook.trouble:
                raise RefusalError(
                    Result.UNMAPPED, "that Node lists no address, and no gateway can look it up"
                )
            elif way.why_not and self._outlook.is_listed:
                raise RefusalError(Result.UNMAPPED, way.why_not)
            elif not way.address:
                return None
            elif (far := await self._connect(call, way.address, course)) or course == self._course(call):
                return far
            else:
                call.retries += 1

    def _course(self, call: Call) -> tuple[Way, Address | None]:
        return ways.find(self._entries, self._outlook, call.host, call.port), self._outlook.gateway

    async def _connect(
        self, call: Call, address: Address, course: tuple[Way, Address | None]
    ) -> socket.socket | None:
        """None if the tunnel cannot take it now, or if its course changes meanwhile."""
        far, place = None, (spell(address), call.port)
        try:
            far = self._socket_for(address)
            while (error := far.connect_ex(place)) in (errno.EINPROGRESS, errno.EALREADY):
                if await self._news(far=far) and course != self._course(call):
                    return None
            if error:
                raise OSError(error, os.strerror(error))
            # A routed network may hold the tunnel's own address.
            if far.getsockname()[0] == place[0]:
                raise RefusalError(Result.UNMAPPED, "that is this pod's own address")
            connected, far = far, None
        except ConnectionRefusedError:
            raise RefusalError(Result.REFUSED, "connection refused") from None
        except OSError as error:
            if error.errno == errno.EHOSTUNREACH and self._outlook.is_listed and not self._outlook.trouble:
                raise RefusalError(Result.NO_ANSWER, "no route to host") from None
            return None
        finally:
            if far:
                far.close()
        return connected

    def _socket_for(self, address: Address) -> socket.socket:
        far = socket.socket(SOCKET_FAMILY[address.version], socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        # Whatever the plan or the routes say, none of its packets can now leave by another interface.
        far.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, self._interface.encode())
        for option in _OPTIONS:
            far.setsockopt(*option)
        return far

    async def _look_up(self, name: str, gateway: Address) -> str:
        """The answer is the tenant's, and is mapped like any address that the API server names."""
        answer = await asyncio.to_thread(consultation.look_up, self._interface, gateway, name)
        found = [each for each in answer if parse_address(each)]
        if not found:
            raise RefusalError(
                Result.UNMAPPED, "that Node lists no address, and the gateway finds none for it"
            )
        return max(found, key=lambda each: bool(ways.find(self._entries, self._outlook, each, 0).address))

    async def _news(self, seconds: float = 0, far: socket.socket | None = None) -> bool:
        """Waits for a change of the plan, or else that long or for that connect. Says if it was a change."""
        waiter, before = self._loop.create_future(), self._outlook
        alarm = self._loop.call_later(seconds, _wake, waiter) if seconds else None
        self._waiting.add(waiter)
        if far:
            self._loop.add_writer(far.fileno(), _wake, waiter)
        try:
            await waiter
        finally:
            self._waiting.discard(waiter)
            if alarm:
                alarm.cancel()
            if far:
                self._loop.remove_writer(far.fileno())
        return self._outlook is not before


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
