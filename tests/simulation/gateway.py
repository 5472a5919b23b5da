"""A gateway: the product's search and drain, and so much of WireGuard as decides who hears whom."""

from dataclasses import dataclass

from kubeletdnat.cluster import member
from kubeletdnat.cluster.node import Announcement
from kubeletdnat.wireguard.drain import Drain
from kubeletdnat.wireguard.search import GATEWAY_PACE, Search

from .network import Alarm

DRAIN_TIMEOUT = 20.0
_RETRANSMIT = 5.2  # of a handshake


@dataclass
class _Peer:
    flow: int | None = None
    session: int | None = None
    handshake: int | None = None
    received: int = 0


class Gateway:
    def __init__(self, world) -> None:
        self.key, self.created = f"gateway-{next(world.clock.numbers)}", f"{world.clock.now:012.0f}"
        self.is_alive, self.is_cut_off, self.reaches_nodes, self.drain = True, False, True, None
        self.queue = self.clock_offset = 0.0  # seconds
        self._world, self._clock, self._search = world, world.clock, Search(GATEWAY_PACE, world.dice)
        self._peers, self._own_flows, self._leases, self._has_said_goodbye = {}, {}, {}, False
        self._alarm = Alarm(world.clock, self._look)
        self._announce()

    def leave(self) -> None:
        self.drain = Drain(self.key, self._clock.now, DRAIN_TIMEOUT)
        self._announce()
        self._keep_draining()

    def hear_leases(self, leases) -> None:
        self._leases = leases
        replicas = [key for key, each in leases.items() if not isinstance(each, member.Gateway)]
        if replicas != list(self._peers):
            self._peers = {key: self._peers.get(key) or _Peer() for key in replicas}
            self._alarm.set(self._clock.now)

    def _announce(self) -> None:
        report = member.Report(is_leaving=bool(self.drain))
        lease = member.Gateway(self.key, self.created, Announcement(self.key), report=report)
        if self.is_alive and self._world.api.write(self.key, lease):
            self._has_said_goodbye = report.is_leaving
        elif self.is_alive:
            self._clock.after(1, self._announce)

    def _keep_draining(self) -> None:
        members, lost = self._leases.values(), self._search.lost
        if self.drain.is_over(members, lost, self._clock.now, is_announced=self._has_said_goodbye):
            self._world.remove(self, lease_stays=0)
        elif self.is_alive:
            self._clock.after(0.1, self._keep_draining)

    def _look(self) -> None:
        if not self.is_alive:
            return
        world, now = self._world, self._clock.now
        orders = self._search.step({key: peer.received for key, peer in self._peers.items()}, now)
        for key in orders.found:
            self._own_flows[key] = self._peers[key].flow
        flows = dict.fromkeys(orders.on_fresh_flow, next(self._clock.numbers))
        world.flows_opened += bool(flows)
        for key, flow in (flows | {key: self._own_flows[key] for key in orders.on_own_flow}).items():
            world.offers[key] += 1
            self._peers[key] = _Peer(flow)
            self._call(key, self._peers[key])
        for key in orders.nudge:
            self._send_data(key, None)
        assert orders.look_at > now, "the search would spin"
        self._alarm.set(orders.look_at)

    # WireGuard

    def _call(self, key: str, peer: _Peer) -> None:
        if self.is_alive and self._peers.get(key) is peer and peer.session is None:
            peer.handshake = next(self._clock.numbers)
            self._send(key, peer.flow, "hear_handshake", peer.handshake, self._clock.now + self.clock_offset)
            self._clock.after(_RETRANSMIT, self._call, key, peer)

    def hear_response(self, key: str, session: int) -> None:
        if (peer := self._peers.get(key)) and session == peer.handshake:
            peer.session, peer.received = session, peer.received + 92
            self._send_data(key, None)

    def hear_check(self, key: str, session: int, check, needs_nodes: bool) -> None:
        if (peer := self._peers.get(key)) and session == peer.session:
            peer.received += 96
            if not needs_nodes or (self.reaches_nodes and check.target.node not in self._world.dead_nodes):
                self._send_data(key, check)

    def has_session(self, key: str, session: int | None) -> bool:
        return session is not None and key in self._peers and self._peers[key].session == session

    def _send_data(self, key: str, answer) -> None:
        if (peer := self._peers[key]).session is not None:
            self._send(key, peer.flow, "hear_data", peer.session, answer)

    def _send(self, key: str, flow: int, method: str, *contents) -> None:
        if self.is_alive and not self.is_cut_off:
            replica, port = self._world.balancer.forward(flow)
            if replica.key == key:
                self._world.carry(self, replica, self.queue, getattr(replica, method), self, port, *contents)
