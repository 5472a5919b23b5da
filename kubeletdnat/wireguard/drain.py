"""When a leaving gateway may go. No I/O."""

from collections.abc import Collection, Container
from typing import NamedTuple

from kubeletdnat.cluster.member import Gateway, Member
from kubeletdnat.wireguard import timers


class Drain(NamedTuple):
    key: str  # our own
    began: float
    timeout: float

    def users(self, members: Collection[Member], lost: Container[str]) -> list[Member]:
        """The Lease of a replica that we have `lost` may go on naming us for minutes."""
        return [
            each
            for each in members
            if self.key in (each.report.gateway, *each.report.drains) and each.announcement.key not in lost
        ]

    def is_over(
        self, members: Collection[Member], lost: Container[str], now: float, *, is_announced: bool
    ) -> bool:
        waited, users = now - self.began, self.users(members, lost)
        heirs = (each for each in members if isinstance(each, Gateway) and each.announcement.key != self.key)
        has_heir = any(not each.report.is_leaving for each in heirs)
        has_streams = any(self.key in each.report.drains for each in users)
        if not is_announced:
            return waited >= min(self.timeout, timers.FUTILE_DRAIN)
        if users and not (has_heir or has_streams):
            patience = max(timers.FUTILE_DRAIN, self.timeout * timers.SHARE_FOR_AN_HEIR)
            return waited >= min(self.timeout, patience)
        return waited >= (self.timeout if users else min(self.timeout, timers.SHORTEST_DRAIN))
