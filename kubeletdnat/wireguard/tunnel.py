"""The driver of both ends' machines, and the only writer of peers.

Its thread takes no writers' lock and runs no rule tool, so nothing that holds up a round holds up a failover.
The loop calls it too, for the plan's changes.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping
from typing import NoReturn

from chains.addresses import Destination
from chains.errors import KernelError
from chains.ruleset import remap_address
from kubeletdnat.config import Config
from kubeletdnat.errors import FailureLog
from kubeletdnat.plan import gateways
from kubeletdnat.plan.desired import Desired
from kubeletdnat.plan.gateways import Choice, Lane
from kubeletdnat.plan.kubelets import Kubelet, Kubelets
from kubeletdnat.plan.topology import NOWHERE
from kubeletdnat.wireguard import timers, wg
from kubeletdnat.wireguard.checks import Checks
from kubeletdnat.wireguard.device import Device
from kubeletdnat.wireguard.flows import Flows
from kubeletdnat.wireguard.peers import Peers, Written
from kubeletdnat.wireguard.steering import Census, Chores, Steering
from kubeletdnat.wireguard.streams import Streams
from kubeletdnat.wireguard.vitals import Remedy

_LONGEST_SLEEP, _LONGEST_TURN = 60.0, 120.0
# A wireguard-go that hangs must not hold up our verdicts.
_LONGEST_COUNT = 1.0

log = logging.getLogger(__name__)


class Tunnel:
    _desired: Desired  # the latest

    def __init__(self, config: Config, device: Device, key: str | None, *, is_patient: bool) -> None:
        """With patience, a new gateway gets the time to find us."""
        self._config, self._lock = config, threading.Lock()
        self._streams, self._kubelets, self._checks = Streams(config), Kubelets(), Checks(config.interface)
        self.peers, self.flows = Peers(config, device, self._streams), Flows(config)
        self.choice = self._found = (
            _find(config, device) if config.wireguard and config.role.dials else Choice()
        )
        self._steering = Steering(key or "", self._found, self._kubelets, is_patient=is_patient)
        self._ruled: Desired | None = None  # the last whose rules are in the kernel
        self._known: tuple[gateways.GatewayPeer, ...] | None = None
        self._written = self._found  # as the peers have it
        self._flows_due, self._must_steer = math.inf, False
        self._censuses = FailureLog("cannot tell which gateway our connections use")

    def round_trips(self) -> Mapping[str, float]:
        return self._steering.judge.round_trips()

    def unheard(self) -> set[str]:
        """The gateways with no recent answer. It takes no lock, so it tells even while we are held up."""
        return self._steering.judge.unheard_since(time.monotonic() - timers.STALE_ANSWER)

    # For the loop

    def observe(self, desired: Desired) -> None:
        """Each new plan. It writes nothing."""
        self._kubelets.follow(desired)
        known = desired.gateways.known if desired.gateways.is_listed else None
        if not desired.delta.peers and known == self._known:
            self._desired = desired
            return
        with self._lock:
            self._desired = desired
            self.peers.note(desired.delta.peers)
            if known is not None and known != self._known:
                self._known, self._must_steer = known, True
                self._steering.follow(known, time.monotonic())
                self.choice = self._steering.choice()._replace(holders=self._written.holders)
                self._checks.wake()

    def write_peers(self, *, reads_first: bool) -> Written:
        """Also tells what the thread has written since the last call."""
        with self._lock:
            if self._known is not None:
                self._checks.wake()
                self._steering.steer(time.monotonic())
            self._write(lambda chosen: self.peers.write(chosen, reads_first=reads_first))
            return self.peers.take_written()

    def follow_rules(self, desired: Desired) -> None:
        """This plan's rules are in the kernel."""
        with self._lock:
            now, choice, count = time.monotonic(), desired.gateways.choice, len(desired.translations)
            self._ruled, self._flows_due, self._must_steer = desired, now, True
            self._steering.rules_written(choice, count, now, has_doubts=bool(desired.report.asks))
            self._checks.wake()
            self._turn(now)

    # For a thread, or a command that has none

    def run(
        self, on_news: Callable[[], None], on_failure: Callable[[], None], alive: Callable[[float], None]
    ) -> NoReturn:
        failures = FailureLog("a step failed; trying again", level=logging.ERROR, repeat=60, step="flows")
        told = self.flows.heard
        while True:
            alive(_LONGEST_SLEEP + _LONGEST_TURN)
            try:
                self._wait_and_turn()
            except (KernelError, OSError) as error:
                failures.failed(error)
                on_failure()
                time.sleep(timers.QUICK_PERIOD)
            if told != (told := self.flows.heard) or self.choice != self._desired.gateways.choice:
                on_news()

    def settle(self) -> bool:
        """Until nothing is unfinished, or the choice has changed. Returns whether it has."""
        before = self.choice
        while self.choice == before and self.peers.has_written:
            if self._steering.is_settled and not self.flows.is_hopeful and self._streams.due == math.inf:
                break
            self._wait_and_turn()
        return self.choice != before

    def abandon_streams(self) -> None:
        """For a command that ends: nobody will look after those on a lane that it has left."""
        if self.choice.lane != self._found.lane:
            self._streams.census(self._desired, Chores(reset=self._found.lane), time.monotonic())

    def examine(self, *, steers: bool) -> Choice:
        """Checks each gateway, and writes nothing. If it `steers`, it gives the choice that we would make."""
        steering = self._steering
        while not steering.is_settled:
            self._checks.wait(steering.judge.due - time.monotonic())
            self._hear(now := time.monotonic())
            self._check(now)
            if steering.judge.count_at <= now:
                steering.judge.count(self._received(), now)
        if self._known and (steers or self.choice.in_use != self._found.in_use):
            steering.see(self._census(Chores(), now := time.monotonic()), now)
            for _ in range(2):  # some moves wait for their rules
                steering.steer(now)
                steering.rules_written(steering.choice(), 0, now, has_doubts=False)
        return steering.choice()

    def _wait_and_turn(self) -> None:
        with self._lock:
            due = min(self._steering.due, self._flows_due, self._streams.due)
        self._checks.wait(
            min(due - time.monotonic(), _LONGEST_SLEEP) if self.peers.has_written else _LONGEST_SLEEP
        )
        with self._lock:
            self._turn(time.monotonic())

    def _turn(self, now: float) -> None:
        steering = self._steering
        self._hear(now)
        if not self.peers.has_written:  # nor are our first rules
            return
        if self._streams.due <= now:
            self._streams.tend(now)
        if self._flows_due <= now and self._ruled:
            self._flows_due = now + timers.LOOK_PERIOD  # if it fails
            self._flows_due = self.flows.tend(self.peers.written, self._ruled, now)
        if self._known is not None and (self._must_steer or steering.due <= now):
            self._check(now)
            remedies = steering.judge.count(self._received(), now) if steering.judge.count_at <= now else {}
            if steering.census_at <= now:
                steering.see(self._census(steering.chores(now), now), now)
            steering.steer(now)
            self._must_steer = False
            self._write(self.peers.write_gateways, only_if_moved=True)
            self._remedy(remedies)

    def _hear(self, now: float) -> None:
        for check, is_refused in self._checks.answers(now):
            self._must_steer |= self._steering.judge.hear(check, now, is_refused=is_refused)

    def _check(self, now: float) -> None:
        for check in self._steering.checks(now):
            if isinstance(check.target, Kubelet):
                address, port = check.target.destination
                twin = remap_address(address, self._config.twins) if check.lane == Lane.ONE else None
                self._checks.send(check, Destination(twin or address, port))
            else:
                size = self._desired.frame.path_mtu or self._desired.link.mtu if check.target else 0
                self._checks.send(check, Destination(self._steering.judge.known[check.key].address), size)

    def _received(self) -> Mapping[str, int]:
        try:
            return wg.received(self._config.interface, _LONGEST_COUNT)
        except KernelError:  # the step `link` says why
            return {}

    def _census(self, chores: Chores, now: float) -> Census:
        try:
            return self._streams.census(self._desired, chores, now)
        except (KernelError, OSError) as error:
            self._censuses.failed(error)
            return Census(set(Lane), set(Lane))

    def _write(self, write: Callable[[Desired], None], *, only_if_moved: bool = False) -> None:
        """The plan hears of a choice only afterwards, so we put it in ourselves."""
        choice, desired = self._steering.choice(), self._desired
        has_moved = (choice.lane, choice.holders) != (self._written.lane, self._written.holders)
        try:
            if has_moved or not only_if_moved:
                chosen = {
                    each.key: desired.peers[each.key]._replace(allowed=each.allowed(choice))
                    for each in desired.gateways.known
                }
                if desired.refused and choice.holders != self._written.holders:
                    self._streams.reset_refused(desired)
                write(desired._replace(peers=desired.peers.updated(chosen)))
                self._written = choice
        finally:
            if (choice := choice._replace(holders=self._written.holders)) != self.choice:
                self.choice = choice

    def _remedy(self, remedies: Mapping[str, Remedy]) -> None:
        peers, interface = self.peers.written, self._config.interface
        for remedy, write in ((Remedy.STOP_SENDING, wg.set_peers), (Remedy.FORGET, wg.replace_peers)):
            keys = [key for key in remedies if remedies[key] == remedy and key in peers]
            write(interface, [wg.Setting(key, peers[key].allowed, NOWHERE) for key in keys])
            if keys and remedy == Remedy.FORGET:
                fields = {"gateways": [peers[key].name for key in keys]}
                log.info("forgot the handshakes of silent gateways", extra={"fields": fields})


def _find(config: Config, device: Device) -> Choice:
    try:
        live = device.peers()
    except KernelError:  # the step `link` will say why
        return Choice()
    choice = gateways.found(config, {key: peer.allowed for key, peer in live.items()})
    return choice._replace(has_answered=bool(choice.in_use and live[choice.in_use].handshake))
