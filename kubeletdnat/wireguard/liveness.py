"""Which members are alive. What we hear through the tunnel outranks what the API server says.

No two clocks are compared. A member is overdue when we have seen no renewal for half its time to live. It
expires only after several looks in a row, over the other half, have found no sign of it. So neither an
outage nor a watch that has gone silent expires anybody. One whose Lease is deleted stays while it is heard.
"""

import logging
import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Protocol

import msgspec

from kubeletdnat.cluster.member import Member
from kubeletdnat.wireguard.wg import KEEPALIVE_SECONDS

_CONFIRMATIONS = 5
# Even an idle peer is heard within this time.
_LONGEST_QUIET = KEEPALIVE_SECONDS + 5.0

log = logging.getLogger(__name__)


class Witness(Protocol):
    def list_afresh(self) -> Mapping[str, Member] | None:
        """None if the API server does not say."""

    def received(self) -> Mapping[str, int]:
        """Bytes from each peer, by key."""

    def excuses(self, member: Member) -> bool:
        """Whether another member hears it, or it may be as unable to renew as we are."""


@dataclass
class _Record:
    member: Member
    look_at: float
    is_overdue: bool = False
    confirmations: int = 0
    received: int = 0  # at the last look
    is_deleted: bool = False
    heard_at: float = -math.inf

    @property
    def is_expired(self) -> bool:
        return self.confirmations >= _CONFIRMATIONS


class Liveness:
    """Stands between the announcements and the plan, and keeps renewals and the dead from it."""

    def __init__(
        self,
        deliver: Callable[[dict[str, Member | None]], None],
        witness: Witness,
        default_ttl: float,
        own_key: str,
    ) -> None:
        self._deliver, self._witness = deliver, witness
        self._default_ttl, self._own_key = default_ttl, own_key
        self._records: dict[str, _Record] = {}
        self._lock = threading.Lock()

    def hear(self, changes: Mapping[str, Member | None], now: float) -> None:
        with self._lock:
            news: dict[str, Member | None] = {}
            keys = {member.announcement.key for member in changes.values() if member}
            moved = [name for name, old in self._records.items() if old.is_deleted and _key(old) in keys]
            for name, member in {**dict.fromkeys(moved), **changes}.items():
                old = self._records.pop(name, None)
                if member and old and old.is_expired and _is_remnant(member, old.member):
                    self._records[name] = replace(old, member=member)
                    continue
                if member:
                    self._records[name] = _Record(member, now + self._ttl(member) / 2)
                elif old and not (old.is_expired or old.member.report.is_leaving or _key(old) in keys):
                    self._records[name] = _Record(old.member, now, is_overdue=True, is_deleted=True)
                    continue
                known = _without_renewal(old.member) if old and not old.is_expired else None
                if (current := member and _without_renewal(member)) != known:
                    news[name] = current
            self._deliver(news)

    def alive(self) -> list[Member]:
        with self._lock:
            return [record.member for record in self._records.values() if not record.is_expired]

    def renewing(self) -> list[Member]:
        with self._lock:
            return [record.member for record in self._records.values() if not record.is_overdue]

    def expire(self, clock: Callable[[], float]) -> list[Member]:
        """Look at those in doubt. Returns the dead, again and again until their announcements go."""
        with self._lock:
            due = [record for record in self._records.values() if record.look_at <= clock()]
            for record in due:
                record.is_overdue, record.look_at = True, clock() + self._ttl(record.member) / 2
        dead = [record for record in due if record.is_expired]
        deleted = [record for record in due if record.is_deleted]
        overdue = [
            each for each in due if not (each.is_expired or each.is_deleted or _key(each) == self._own_key)
        ]
        received = self._witness.received() if deleted or overdue else {}
        heard = {record.member.name for record in deleted + overdue if _is_heard(record, received)}
        self._drop_the_quiet(deleted, heard, clock())
        if overdue:
            dead += self._confirm(overdue, heard, clock)
        return [record.member for record in dead]

    def _drop_the_quiet(self, deleted: list[_Record], heard: set[str], now: float) -> None:
        with self._lock:
            for record in deleted:
                name, patience = record.member.name, min(self._ttl(record.member) / 2, _LONGEST_QUIET)
                record.heard_at = now if name in heard else record.heard_at
                record.look_at = now + patience / 10
                if self._records.get(name) is record and now - record.heard_at > patience:
                    del self._records[name]
                    self._deliver({name: None})

    def _confirm(self, overdue: list[_Record], heard: set[str], clock: Callable[[], float]) -> list[_Record]:
        """Returns those that expired now."""
        present = self._witness.list_afresh()
        excused = {record.member.name for record in overdue if self._witness.excuses(record.member)}
        expired = []
        with self._lock:
            for record in overdue:
                member, name = record.member, record.member.name
                if self._records.get(name) is not record:
                    continue  # renewed meanwhile
                record.look_at = clock() + self._ttl(member) / 2 / (_CONFIRMATIONS - 1)
                if present is None or present.get(name, member) != member or name in excused:
                    record.confirmations = 0
                    continue
                # What we had received by the first look may be of any age, so that look counts.
                record.confirmations = 1 if name in heard else record.confirmations + 1
                if record.is_expired:
                    log.warning("a member expired", extra={"fields": {"lease": name}})
                    self._deliver({name: None})
                    expired.append(record)
        return expired

    def _ttl(self, member: Member) -> float:
        return member.ttl if member.ttl > 0 else self._default_ttl


def _key(record: _Record) -> str:
    return record.member.announcement.key


def _is_heard(record: _Record, received: Mapping[str, int]) -> bool:
    """Since the last look. The count begins again when a peer is replaced."""
    before, record.received = record.received, received.get(_key(record), 0)
    return record.received not in (0, before)


def _is_remnant(member: Member, before: Member) -> bool:
    """When a posting or a Lease goes, the other of the two shows. That is no sign of life."""
    return member.version in ("", before.version) and member.posted in ("", before.posted)


def _without_renewal(member: Member) -> Member:
    return msgspec.structs.replace(member, version="", posted="")
