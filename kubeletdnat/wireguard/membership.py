"""Our own part in the tunnel: announcing ourselves, turning ready, and leaving."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Container, Mapping, Set
from typing import NamedTuple

import msgspec

from chains.errors import KernelError
from kubeletdnat.cluster import board
from kubeletdnat.cluster.api.background import in_background
from kubeletdnat.cluster.api.backoff import Backoff
from kubeletdnat.cluster.api.client import Client
from kubeletdnat.cluster.member import KINDS, Gateway, Member, Report
from kubeletdnat.cluster.node import Node
from kubeletdnat.cluster.watch import NewWatch
from kubeletdnat.config import Config
from kubeletdnat.errors import ApiError, FailureLog
from kubeletdnat.wireguard import flows, wg
from kubeletdnat.wireguard.announce import Announcer
from kubeletdnat.wireguard.drain import Drain
from kubeletdnat.wireguard.readiness import Readiness
from kubeletdnat.wireguard.roster import Deliver, Roster

_LONGEST_CALLS = 300.0
_LONGEST_LEAVING = 2.0
# After a drain the API server may be another one, or be reached only by the detour.
_LONGEST_WITHDRAWAL = 5.0

log = logging.getLogger(__name__)


class Standing(NamedTuple):
    """What the last round found."""

    report: Report
    has_peers: bool
    can_forward: bool


class Listener(NamedTuple):
    on_failure: Callable[[], None]  # of an announcement
    on_wait: Callable[[float], None]  # we hold a rollout back, and will say so again within that time
    on_ready: Callable[[], None]


class Membership:
    def __init__(
        self,
        config: Config,
        client: Client,
        key: str,
        new_watch: NewWatch,
        deliver: Deliver,
        listener: Listener,
    ) -> None:
        self._config, self._client, self._key, self._listener = config, client, key, listener
        self.roster = Roster(config, client, key, new_watch, deliver, self._hear_members)
        self._role = config.role
        self._announcer = Announcer(config, client, key)
        self._lease = self._announcer.lease
        self._own_node: Node | None = None
        self._standing: Standing | None = None
        self._readiness = Readiness(key, is_gateway=self._role.relays)
        self._judging, self._announcing = threading.Lock(), threading.Lock()
        self._prompt, self._hurry = threading.Event(), threading.Event()
        self._drain: Drain | None = None
        self._has_said_goodbye = False
        self._waits = FailureLog("not ready yet", level=logging.INFO)

    @property
    def is_ready(self) -> bool:
        """An agent replaces only the one on its own node, so it has nobody to wait for."""
        return not self._role.has_lease or self._readiness.is_ready

    @property
    def must_drain(self) -> bool:
        """Until a gateway has announced itself, any Lease with its key is an earlier process's."""
        return self._role.relays and self._standing is not None

    def follow(self, standing: Standing) -> None:
        """A gateway announces itself once it can forward, and asks replicas to move whenever it cannot."""
        before = self._standing
        if self._role.has_lease and standing != before and (standing.can_forward or before):
            self._standing = standing
            self._judge(set(standing.report.hears))
            is_first = not before and (self._role.relays or not self.is_ready)
            if is_first or self._report(standing) != self._report(before):
                self._prompt.set()

    def hear_nodes(self, changes: Mapping[str, Node | None]) -> None:
        if (name := self._config.own_node) and name in changes:
            self._own_node = changes[name]
            self._prompt.set()

    def hear_network(self) -> None:
        if self._config.endpoint:  # our address may have changed
            self._prompt.set()

    def keep_announcing(self, alive: Callable[[float], None]) -> None:
        config = self._config
        period = config.member_ttl / 4 if self._role.has_lease else config.resync_period
        backoff, failures = Backoff(), FailureLog("cannot announce ourselves; trying again")
        while True:
            alive(period + _LONGEST_CALLS)
            self._prompt.clear()
            # The pause also keeps two agents with one name from fighting at full speed.
            began, pause, wait = time.monotonic(), min(1.0, period / 4), period
            try:
                with self._announcing:
                    if node := self._own_node:
                        self._announcer.annotate(node)
                    elif (
                        self._role.has_lease
                        and self.roster.is_listed
                        and (self._standing or not self._role.relays)
                    ):
                        wait = self._renew(period, backoff)
                    else:
                        pause, wait = (
                            0,
                            0.02 if self._role.has_lease and not self.roster.is_listed else period,
                        )
            except (ApiError, KernelError) as error:
                self.roster.can_lease = self.roster.can_announce = not self._role.has_lease
                self._listener.on_failure()
                failures.failed(error)
                self._show_life()
                wait = (
                    max(pause, _pause_after(error, backoff, period)) if isinstance(error, ApiError) else pause
                )
                alive(wait + _LONGEST_CALLS)
                time.sleep(wait)
            else:
                failures.ended()
                self._hurry.wait(began + pause - time.monotonic())
                self._hurry.clear()
                self._prompt.wait(began + wait - time.monotonic())

    def bury(self, member: Member) -> None:
        """Replicas delete the Leases of the dead, and each kind clears its own board."""
        with contextlib.suppress(ApiError):  # another may be quicker, or it has renewed
            if member.version and self._role.dials:
                self._lease.delete(member)
        with contextlib.suppress(ApiError):
            if member.is_on_board and (label := self._role.own_lease) and type(member) is KINDS[label]:
                board.take_down(self._client, label, member.name)

    def drain(self, lost: Container[str]) -> bool:
        """A gateway asks the replicas to move, and calls this until it says that they are done."""
        now, members = time.monotonic(), self.roster.alive()
        if not self._drain:
            self._drain = Drain(self._key, now, self._config.drain_timeout)
            self._hurry.set()
            self._prompt.set()
        is_over = self._drain.is_over(members, lost, now, is_announced=self._has_said_goodbye)
        if is_over and (users := [each.name for each in self._drain.users(members, lost)]):
            log.warning("leaving while replicas still use us", extra={"fields": {"replicas": users[:5]}})
        return is_over

    def leave(self) -> None:
        """Before the process ends. A replica with no key file may never be seen again, so its Lease goes."""
        may_return = self._config.key_file if not self._role.relays else not self._standing
        # Held for good, or the deletion would prompt us to take a new Lease.
        if not self._role.has_lease or may_return or not _in_time(self._announcing.acquire):
            return
        if self._has_said_goodbye:
            _in_time(self._keep_withdrawing, _LONGEST_WITHDRAWAL)
        elif _in_time(self._say_goodbye):
            _in_time(self._lease.withdraw)

    def _hear_members(self, kind: type[Member], changes: Mapping[str, Member | None]) -> None:
        others = [each for each in changes.values() if each and each.announcement.key != self._key]
        with self._judging:
            for member in others:
                self._readiness.hear(member)
        is_asked = self.is_ready and any(member.report.is_waiting for member in others)
        may_be_ours = self._lease.name in changes and changes[self._lease.name] in (None, *others)
        if self._role.has_lease and (is_asked or may_be_ours):
            self._prompt.set()

    def _renew(self, period: float, backoff: Backoff) -> float:
        """Returns when to do so again, unless something changes."""
        roster, standing = self.roster, self._standing
        hears = self._hears(standing) if standing else set()
        self._judge(hears)
        is_waiting = bool(standing) and not self.is_ready
        report = msgspec.structs.replace(
            self._report(standing), hears=tuple(sorted(hears)), is_waiting=is_waiting
        )
        refusal = self._announcer.renew(report, roster.known())
        roster.can_lease, roster.can_announce = not refusal, True
        if self._drain and report.is_leaving and not self._has_said_goodbye:
            self._has_said_goodbye = True
            log.info("leaving; forwarding until the replicas' streams have ended")
        if refusal:
            self._listener.on_failure()
            period = _pause_after(refusal, backoff, period)
        else:
            backoff.reset()
        if is_waiting:
            self._judge(hears, has_asked=True)
            self._listener.on_wait(self._readiness.pause)
            if self._readiness.is_outdone:
                self._waits.failed("others have a tunnel that we lack, so a rollout must not remove them")
            return self._readiness.pause
        return period

    def _report(self, standing: Standing | None) -> Report:
        if not standing:
            # The first round has yet to take over the open questions of the process before us.
            own = (each for each in self.roster.alive() if each.announcement.key == self._key)
            return Report(asks=next((each.report.asks for each in own), ()))
        return msgspec.structs.replace(
            standing.report, is_leaving=bool(self._drain) or not standing.can_forward
        )

    def _hears(self, standing: Standing) -> set[str]:
        """Nothing checks an agent, or a replica that has no flow. For those a recent handshake will do."""
        hears = set(standing.report.hears)
        if standing.has_peers and (self._role.relays or not hears):
            checked = {each.announcement.key for each in self.roster.known() if isinstance(each, Gateway)}
            with contextlib.suppress(KernelError):  # the step `link` says why
                shaken = sorted(wg.in_session(self._config.interface, time.time()) - checked)
                hears.update(shaken if self._role.relays else shaken[:1])
        return hears

    def _judge(self, hears: Set[str], *, has_asked: bool = False) -> None:
        if self.is_ready or not (standing := self._standing):
            return
        members = self.roster.alive()
        with self._judging:
            self._readiness.review(members, hears, has_peers=standing.has_peers)
            if has_asked:
                self._readiness.asked(members, hears)
        if self.is_ready:
            self._listener.on_ready()

    def _show_life(self) -> None:
        """Keepalives do that too, but too seldom for a short time to live."""
        if self._role.has_lease and self._config.member_ttl < 4 * wg.KEEPALIVE_SECONDS:
            with contextlib.suppress(KernelError):
                for peer in wg.show(self._config.interface).peers.values():
                    flows.nudge(peer.allowed, self._config.interface)

    def _say_goodbye(self) -> None:
        """Or the others would keep us for as long as they hear our link."""
        self._announcer.renew(Report(is_leaving=True), self.roster.known())

    def _keep_withdrawing(self) -> None:
        deadline = time.monotonic() + _LONGEST_WITHDRAWAL - 1
        while time.monotonic() < deadline:
            with contextlib.suppress(ApiError):
                return self._lease.withdraw()
            time.sleep(0.25)
        return self._lease.withdraw()


def _pause_after(error: ApiError, backoff: Backoff, period: float) -> float:
    """No longer than between two renewals, unless the server asks for that."""
    pause = backoff.after(error)
    return pause if error.retry_after else min(pause, period)


def _in_time(call: Callable[[], object], seconds: float = _LONGEST_LEAVING) -> bool:
    """Whether it succeeded. A dead API server must not hold up our exit."""
    try:
        in_background(call).result(seconds)
    except (ApiError, KernelError, TimeoutError) as error:
        log.warning(
            "our Lease is left to expire", extra={"fields": {"error": str(error) or "no answer in time"}}
        )
        return False
    return True
