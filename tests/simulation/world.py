"""Gateways, replicas and what lies between them, and the rules by which a reset is judged."""

import math
from collections import Counter
from random import Random

from kubeletdnat.plan.gateways import Lane
from kubeletdnat.wireguard import timers

from .gateway import DRAIN_TIMEOUT, Gateway
from .network import ApiServer, Balancer, Clock
from .replica import Replica, Stream

# Shorter than the product's, so that the run need not wait for the dead.
LEASE_SECONDS = 12.0
_LEAST_WAIT = 8.0


class World:
    def __init__(self, seed, kind, replicas, gateways=2, *, round_trip=0.002, loss=0.0) -> None:
        self.clock, self.dice = Clock(), Random(seed)
        self.round_trip, self.loss = round_trip, loss
        self.replicas, self.by_key, self.dead_nodes = [], {}, set()
        self.api = ApiServer(self.clock, lambda: [*self.gateways, *self.replicas])
        self.balancer = Balancer(kind, self.replicas, self.clock, self.dice)
        self.flows_opened, self.offers, self.resets = 0, Counter(), 0
        self.must_lose_nothing = False  # on lanes 0 and 1, in the present fault
        for _ in range(gateways):
            self.add_gateway()
        self.replicas += [Replica(self) for _ in range(replicas)]

    @property
    def gateways(self) -> list[Gateway]:
        return list(self.by_key.values())

    def add_gateway(self) -> Gateway:
        gateway = Gateway(self)
        self.by_key[gateway.key] = gateway
        return gateway

    def remove(self, member, lease_stays: float = LEASE_SECONDS) -> None:
        member.is_alive = False
        if member in self.replicas:
            self.replicas.remove(member)
        elif self.by_key.pop(member.key, None) and member.drain:
            has_time_left = self.clock.now < member.drain.began + DRAIN_TIMEOUT
            is_used = any(
                each.gateway is member
                for one in self.replicas
                for each in one.open()
                if each.lane != Lane.ROUTED
            )
            assert not (self.must_lose_nothing and has_time_left and is_used), (
                "a gateway left with a stream open"
            )
        self.clock.after(lease_stays, self.api.expire, member.key)

    def carry(self, gateway: Gateway, replica: Replica, delay: float, arrival, *contents) -> None:
        """One packet, in either direction."""
        if not (gateway.is_cut_off or replica.is_cut_off or (self.loss and self.dice.random() < self.loss)):
            self.clock.after(self.round_trip / 2 + delay, arrival, *contents)

    def judge_reset(self, replica: Replica, stream: Stream) -> None:
        gateway, now, self.resets = stream.gateway, self.clock.now, self.resets + 1
        if not gateway.is_alive:
            return
        quiet = now - replica.answered_at[gateway.key]
        if stream.lane == Lane.ROUTED or now < replica.rules_hang_until:  # only a move of allowed IPs will do
            is_silent = quiet >= timers.SILENT and not gateway.queue
            is_failing = gateway.key in replica.failing and not gateway.queue
            assert is_silent or is_failing or gateway.drain, "allowed IPs moved with no need"
        else:
            assert quiet >= _LEAST_WAIT, "a stream was reset too soon"
            assert not self.must_lose_nothing, "a stream was reset though its gateway could be found in time"

    def run(self, seconds: float) -> None:
        self.clock.run(seconds)

    def seconds_until(self, is_true, most: float) -> float:
        began, step = self.clock.now, 0.05
        while not is_true():
            if self.clock.now - began > most:
                return math.inf
            self.run(step)
            step = min(1.2 * step, 0.25)
        return self.clock.now - began

    def works(self) -> bool:
        """Whether every replica's new connections would."""
        return all(each.carrier(lane) for each in self.replicas for lane in (each.ruled.lane, Lane.ROUTED))

    def is_whole(self) -> bool:
        """And each has a standby that works, and hears all gateways."""
        return (
            all(
                each.choice.health.answering >= self.by_key.keys()
                and not each.choice.health.failing
                and len({each.carrier(Lane.ZERO), each.carrier(Lane.ONE)} - {None})
                == min(2, len(self.by_key))
                for each in self.replicas
            )
            and self.works()
        )
