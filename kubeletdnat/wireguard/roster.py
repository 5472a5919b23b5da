"""Who else is in the tunnel: the members that are announced or heard, until they expire."""

import contextlib
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial

from chains.errors import KernelError
from kubeletdnat.cluster.api.client import Client
from kubeletdnat.cluster.member import KINDS, Member
from kubeletdnat.cluster.watch import NewWatch
from kubeletdnat.config import Config
from kubeletdnat.wireguard import wg
from kubeletdnat.wireguard.directory import Directory
from kubeletdnat.wireguard.liveness import Liveness

_LONGEST_PERIOD = 1.0
_LONGEST_CALLS = 300.0

Deliver = Callable[[type[Member], dict[str, Member | None]], None]


class Roster:
    """Thread-safe. `deliver` gets what the plan needs, and `on_news` every renewal too."""

    def __init__(
        self,
        config: Config,
        client: Client,
        key: str,
        new_watch: NewWatch,
        deliver: Deliver,
        on_news: Deliver,
    ) -> None:
        # Whether our own Lease was last renewed, and whether that or the board was.
        self.can_lease = self.can_announce = True
        self._config, self._on_news = config, on_news
        self._has_deletion = threading.Event()
        self._directories = {
            label: Directory(client, config.member_namespace, label, new_watch, partial(self._hear, label))
            for label in config.watched_leases
        }
        self._liveness = {
            label: Liveness(
                partial(deliver, KINDS[label]), _Witness(self, each, config), config.member_ttl, key
            )
            for label, each in self._directories.items()
        }

    @property
    def is_listed(self) -> bool:
        return all(directory.is_listed for directory in self._directories.values())

    def watches(self) -> dict[str, Callable[[], None]]:
        every = (pair for directory in self._directories.values() for pair in directory.watches.items())
        return {name: watch.run for name, watch in every}

    def alive(self) -> list[Member]:
        return [member for liveness in self._liveness.values() for member in liveness.alive()]

    def known(self) -> list[Member]:
        """All who hold an address: the dead too while they are announced."""
        return self.alive() + [one for each in self._directories.values() for one in each.members.values()]

    def renewing(self) -> list[Member]:
        return [member for liveness in self._liveness.values() for member in liveness.renewing()]

    def is_heard_by_another(self, key: str) -> bool:
        """The word of one that is overdue itself does not count, or the dead would keep each other."""
        return any(key in one.report.hears for one in self.renewing())

    def keep_expiring(self, alive: Callable[[float], None], bury: Callable[[Member], None]) -> None:
        while True:
            alive(_LONGEST_CALLS)
            self._has_deletion.clear()
            for liveness in self._liveness.values():
                for member in liveness.expire(time.monotonic):
                    alive(_LONGEST_CALLS)
                    bury(member)
            self._has_deletion.wait(min(_LONGEST_PERIOD, self._config.member_ttl / 40))

    def _hear(self, label: str, changes: dict[str, Member | None]) -> None:
        self._liveness[label].hear(changes, time.monotonic())
        if None in changes.values():
            self._has_deletion.set()
        self._on_news(KINDS[label], changes)


class _Witness:
    def __init__(self, roster: Roster, directory: Directory, config: Config) -> None:
        self._roster, self._interface = roster, config.interface
        self.list_afresh = directory.list_afresh

    def received(self) -> Mapping[str, int]:
        with contextlib.suppress(KernelError):  # with no link, nobody is heard
            return wg.received(self._interface)
        return {}

    def excuses(self, member: Member) -> bool:
        roster = self._roster
        can_renew = roster.can_announce if member.is_on_board else roster.can_lease
        return not can_renew or roster.is_heard_by_another(member.announcement.key)
