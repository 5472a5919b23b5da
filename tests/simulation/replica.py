"""A replica: the product's machine, driven as `Tunnel` drives it, over a kernel that is only its outline."""

import itertools
import math
from dataclasses import dataclass
from ipaddress import ip_address, ip_network

from chains.addresses import Destination
from kubeletdnat.cluster import member
from kubeletdnat.cluster.node import Announcement
from kubeletdnat.plan.gateways import Choice, GatewayPeer, Lane
from kubeletdnat.plan.kubelets import Kubelet
from kubeletdnat.wireguard import timers
from kubeletdnat.wireguard.steering import Census, Steering
from kubeletdnat.wireguard.vitals import Remedy

from .network import Alarm

NODES = ("a", "b", "c")
_SOME = frozenset([ip_network("192.0.2.0/24")])
_RULES_SECONDS, _DOWNLOAD_BYTES_PER_SECOND = 0.02, 250_000


class Kubelets:
    def __init__(self) -> None:
        self._turns = itertools.cycle(
            Kubelet(name, Destination(ip_address("192.0.2.1"), 10250)) for name in NODES
        )

    def next(self) -> Kubelet:
        return next(self._turns)

    def __contains__(self, kubelet: Kubelet) -> bool:
        return True


@dataclass
class Peer:
    port: int | None = None
    session: int | None = None
    received: int = 0
    newest_handshake: float = -math.inf  # by the gateway's clock


@dataclass(eq=False)
class Stream:
    gateway: object
    lane: Lane
    ends_at: float = math.inf


class Replica:
    def __init__(self, world) -> None:
        self.key, self.is_alive, self.is_cut_off = f"replica-{next(world.clock.numbers)}", True, False
        self.choice = self.ruled = Choice()  # as the peers have it, and the rules
        self.streams: list[Stream] = []
        self.peers: dict[str, Peer] = {}
        self.answered_at: dict[str, float] = {}  # by gateway
        self._heard_at: dict[str, float] = {}
        self.rules_hang_until, self.changes, self.failing = 0.0, 0, {}
        self._world, self._clock = world, world.clock
        self._steering, self._known = Steering(self.key, Choice(), Kubelets()), None
        self._alarm, self._rules, self._lease = (
            Alarm(world.clock, each) for each in (self._turn, self._rule, self._announce)
        )
        self._announced_at = -math.inf
        self._announce()

    def carrier(self, lane: Lane):
        """The gateway through which a new connection would work now, if any."""
        world, key = self._world, self.choice.holders[lane]
        gateway, peer = world.by_key.get(key), self.peers.get(key)
        if not (gateway and peer and gateway.has_session(self.key, peer.session) and gateway.reaches_nodes):
            return None
        is_open = not (self.is_cut_off or gateway.is_cut_off) and world.balancer.lets_back(peer.port, self)
        is_answering = (
            self._clock.now - self.answered_at.get(key, -math.inf)
            < 2 * timers.CHECK_PERIOD + world.round_trip
        )
        return gateway if is_open and is_answering else None

    def open_streams(self, seconds: float) -> None:
        for lane in (self.ruled.lane, Lane.ROUTED):
            if gateway := self.carrier(lane):
                self.streams.append(Stream(gateway, lane, self._clock.now + seconds))

    def open(self) -> list[Stream]:
        self.streams = [each for each in self.streams if each.ends_at > self._clock.now]
        return self.streams

    def hear_leases(self, leases) -> None:
        known = tuple(
            GatewayPeer(key, "", key, each.created, (), (_SOME,) * len(Lane), each.report.is_leaving)
            for key, each in leases.items()
            if isinstance(each, member.Gateway)
        )
        if known != self._known:
            self._known, self.peers = known, {each.key: self.peers.get(each.key) or Peer() for each in known}
            self._steering.follow(known, self._clock.now)
            self._alarm.set(self._clock.now)

    # The driver

    def _turn(self) -> None:
        if not self.is_alive:
            return
        steering, now = self._steering, self._clock.now
        for check in steering.checks(now):
            self._send(check)
        remedies = steering.judge.count(self._received(), now) if steering.judge.count_at <= now else {}
        if steering.census_at <= now:
            self._reset(steering.chores(now).reset)
            lanes = {each.lane for each in self.open()}
            steering.see(Census(lanes, lanes), now)
        steering.steer(now)
        if (choice := steering.choice()) != self.choice:
            self._write(choice)
        for key, remedy in remedies.items():
            self.peers[key].port = None
            self.peers |= {key: Peer()} if remedy == Remedy.FORGET else {}
        self._alarm.set(steering.due)

    def _write(self, choice: Choice) -> None:
        self.failing = choice.health.failing
        for lane in Lane:
            if choice.holders[lane] != self.choice.holders[lane]:
                self._reset(lane)
        self.choice, self.changes, now = choice, self.changes + 1, self._clock.now
        self._rules.set(max(now, self.rules_hang_until) + _RULES_SECONDS)
        self._lease.set(max(now, self._announced_at + 1))

    def _rule(self) -> None:
        self.ruled = self.choice
        self._steering.rules_written(self.ruled, len(NODES), self._clock.now, has_doubts=False)
        self._alarm.set(self._clock.now)

    def _announce(self) -> None:
        self._announced_at, lease = (
            self._clock.now,
            member.Member(self.key, "", Announcement(self.key), report=self.choice.report),
        )
        if self.is_alive and not self._world.api.write(self.key, lease):
            self._lease.set(self._clock.now + 1)

    def _reset(self, lane: Lane | None) -> None:
        for stream in [each for each in self.open() if each.lane == lane]:
            self.streams.remove(stream)
            self._world.judge_reset(self, stream)

    def _received(self) -> dict[str, int]:
        """A queue is deep because a download fills it."""
        for key, peer in self.peers.items():
            if (gateway := self._world.by_key.get(key)) and gateway.queue:
                peer.received += int(
                    _DOWNLOAD_BYTES_PER_SECOND * (self._clock.now - self._heard_at.get(key, 0))
                )
                self._heard_at[key] = self._clock.now
        return {key: peer.received for key, peer in self.peers.items()}

    # WireGuard

    def _send(self, check) -> None:
        world, needs_nodes = self._world, isinstance(check.target, Kubelet)
        key = self.choice.holders[check.lane] if needs_nodes else check.key
        if (
            (gateway := world.by_key.get(key))
            and (peer := self.peers.get(key))
            and world.balancer.lets_back(peer.port, self)
        ):
            world.carry(gateway, self, 0, gateway.hear_check, self.key, peer.session, check, needs_nodes)

    def hear_handshake(self, gateway, port: int, session: int, timestamp: float) -> None:
        if (peer := self.peers.get(gateway.key)) and timestamp > peer.newest_handshake:
            peer.session, peer.newest_handshake = session, timestamp
            self.hear_data(gateway, port, session, None)
            self._world.carry(gateway, self, 0, gateway.hear_response, self.key, session)

    def hear_data(self, gateway, port: int, session: int, check) -> None:
        if not ((peer := self.peers.get(gateway.key)) and peer.session == session):
            return
        now = self._heard_at[gateway.key] = self._clock.now
        peer.port, peer.received = port, peer.received + 148
        if check and now - check.sent_at <= timers.LONGEST_ANSWER:
            self.answered_at[gateway.key] = now
            is_news = self._steering.judge.hear(check, now, is_refused=not isinstance(check.target, Kubelet))
            self._alarm.set(now if is_news else self._steering.due)
