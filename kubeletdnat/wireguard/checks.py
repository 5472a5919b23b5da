"""Sending checks through the tunnel, and waiting for their answers.

A check of a gateway is a TCP SYN to port 0 of its tunnel address. Nothing can listen there and no rule of
ours can match it, so its kernel answers with a reset. That needs no privilege, and has no rate limit.
"""

import contextlib
import errno
import os
import select
import socket
import struct
from collections.abc import Iterator

from chains.addresses import SOCKET_FAMILY, Destination
from chains.ruleset import HEADER_BYTES, TRIAL_MARK
from kubeletdnat.wireguard import timers
from kubeletdnat.wireguard.judge import Check

_FASTOPEN_NO_COOKIE = 34
# Of a SYN with data, the kernel keeps 40 bytes for options, and uses half.
_UNUSED_OPTIONS = 20
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Checks:
    """One thread may `wait` while another calls the rest."""

    def __init__(self, interface: str) -> None:
        self._interface = interface.encode()
        self._under_way: dict[int, tuple[Check, socket.socket]] = {}
        self._poll, self._news = select.epoll(), os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)

    def send(self, check: Check, to: Destination, size: int = 0) -> None:
        """With a `size`, as a packet of so many bytes."""
        family, place = to.address.version, (str(to.address), to.port)
        channel = socket.socket(SOCKET_FAMILY[family], socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        # Without our route, a stranger might answer. Kernels before 5.7 want a privilege for this.
        with contextlib.suppress(OSError):
            channel.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, self._interface)
        try:
            if to.port:
                # We hold back the handshake's last packet, so the kubelet sees no connection and logs none.
                channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 1)
                channel.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
                channel.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, TRIAL_MARK)
            if size:
                segment = size - HEADER_BYTES[family] + _UNUSED_OPTIONS
                channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, segment)
                channel.setsockopt(socket.IPPROTO_TCP, _FASTOPEN_NO_COOKIE, 1)
                channel.sendto(bytes(size), socket.MSG_FASTOPEN, place)
            elif channel.connect_ex(place) != errno.EINPROGRESS:
                return channel.close()
        except OSError:
            return channel.close()
        self._under_way[channel.fileno()] = check, channel
        return self._poll.register(channel, select.EPOLLOUT)

    def answers(self, now: float) -> Iterator[tuple[Check, bool]]:
        """Each that has come, and whether it is a refusal. Gives up the checks that are too old."""
        for descriptor, _ in self._poll.poll(0):
            check, channel = self._under_way.pop(descriptor)
            error = channel.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            self._end(channel)
            if error in (0, errno.ECONNREFUSED):
                yield check, bool(error)
        for descriptor, (check, channel) in list(self._under_way.items()):
            if now - check.sent_at > timers.LONGEST_ANSWER:
                self._end(channel)
                del self._under_way[descriptor]

    def wait(self, seconds: float) -> None:
        """Until there are `answers`, or somebody calls `wake`."""
        # Not by epoll itself, which counts only whole milliseconds.
        if self._news in select.select([self._poll.fileno(), self._news], [], [], max(0.0, seconds))[0]:
            os.eventfd_read(self._news)

    def wake(self) -> None:
        os.eventfd_write(self._news, 1)

    def _end(self, channel: socket.socket) -> None:
        self._poll.unregister(channel)  # a tool that is just starting may hold a copy
        channel.close()
