"""Every IP packet that crosses some hosts, on any of their interfaces."""

import select
import socket
import struct
import threading
from typing import NamedTuple, Self

from .host import Host

_EVERY_PROTOCOL, _IPV4, _IPV6 = 0x0003, 0x0800, 0x86DD
_SOL_PACKET, _PACKET_STATISTICS = 263, 6
_HOP_BY_HOP = 0


class Packet(NamedTuple):
    protocol: int
    source: str
    destination: str
    payload: bytes

    @property
    def is_wireguard(self) -> bool:
        """UDP to or from the mesh's port, that starts with one of WireGuard's four message types."""
        if self.protocol != socket.IPPROTO_UDP:
            return False
        *ports, kind = *struct.unpack_from("!HH", self.payload), self.payload[8:12]
        return 7838 in ports and int.from_bytes(kind, "little") in (1, 2, 3, 4)

    @property
    def is_housekeeping(self) -> bool:
        """Neighbour discovery and multicast reports, which any link carries."""
        if self.protocol == socket.IPPROTO_ICMPV6:
            return 133 <= self.payload[0] <= 137
        return self.protocol in (_HOP_BY_HOP, socket.IPPROTO_IGMP)


class Capture:
    """Fills `packets` during a `with` block. To miss a packet is an error."""

    def __init__(self, *hosts: Host) -> None:
        self.packets: list[Packet] = []
        self._hosts = hosts
        self._ending = threading.Event()

    def __enter__(self) -> Self:
        kind = socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(_EVERY_PROTOCOL)
        self._sockets = [host.socket(*kind) for host in self._hosts]
        for tap in self._sockets:
            tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 24)
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ending.set()
        self._thread.join(60)
        missed = 0
        for tap in self._sockets:
            missed += struct.unpack("=II", tap.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8))[1]
            tap.close()
        assert not missed, f"the capture missed {missed} packets"

    def outside_wireguard(self) -> list[Packet]:
        return [packet for packet in self.packets if not (packet.is_wireguard or packet.is_housekeeping)]

    def shows(self, text: bytes) -> bool:
        return any(text in packet.payload for packet in self.packets)

    def _listen(self) -> None:
        while True:
            is_ending = self._ending.is_set()
            ready, _, _ = select.select(self._sockets, [], [], 0.02)
            if is_ending and not ready:
                return
            for tap in ready:
                data, (_, kind, *_) = tap.recvfrom(1 << 17)
                if kind == _IPV4:
                    ends = (socket.inet_ntop(socket.AF_INET, data[at : at + 4]) for at in (12, 16))
                    self.packets.append(Packet(data[9], *ends, data[4 * (data[0] & 15) :]))
                elif kind == _IPV6:
                    ends = (socket.inet_ntop(socket.AF_INET6, data[at : at + 16]) for at in (8, 24))
                    self.packets.append(Packet(data[6], *ends, data[40:]))
