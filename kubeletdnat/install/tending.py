"""The loop that looks after the gateways. Only the newest replica does, so two versions never fight."""

import logging
import time
from collections.abc import Callable
from itertools import islice
from typing import NoReturn

from kubeletdnat.cluster.api.backoff import Backoff
from kubeletdnat.cluster.api.client import Client
from kubeletdnat.cluster.member import Member
from kubeletdnat.config import Config
from kubeletdnat.errors import ApiError, FailureLog
from kubeletdnat.install.installer import Installer
from kubeletdnat.install.placement import Placement
from kubeletdnat.plan.desired import Desired

_LONGEST_PERIOD, _LONGEST_PASS = 15.0, 1500.0
_LOOK_PERIOD = 1.0  # for whether it is our turn
_PAUSE_WITHOUT_RIGHTS = 600.0

log = logging.getLogger(__name__)


class Tending:
    def __init__(
        self, config: Config, client: Client, key: str, renewing: Callable[[], list[Member]]
    ) -> None:
        """`renewing` gives the members whose Leases are current."""
        self._config, self._client, self._key, self._renewing = config, client, key, renewing
        self._period = min(_LONGEST_PERIOD, config.resync_period / 2)
        self._installer, self._placement = Installer(config), Placement(client, config.member_namespace)
        self._backoff = Backoff()
        self._installs = FailureLog(
            "cannot install the gateways", "the gateways are installed", logging.ERROR
        )
        self._placements = FailureLog("cannot look after where the gateways run")

    def run(
        self, desired: Callable[[], Desired], on_failure: Callable[[], None], alive: Callable[[float], None]
    ) -> NoReturn:
        install_at = place_at = 0.0
        while True:
            alive(_LONGEST_PASS)
            if self._config.gateway_image and install_at <= time.monotonic() and self._is_newest(desired()):
                install_at = self._install(desired, on_failure) + time.monotonic()
            if place_at <= time.monotonic() and desired().expects_gateways and self._is_newest(desired()):
                place_at = self._place(desired()) + time.monotonic()
            time.sleep(min(_LOOK_PERIOD, self._period))

    def _is_newest(self, desired: Desired) -> bool:
        """By the API server's clock. Version 0.1, which announces no settings, does none of this."""
        alive = {each.name for each in self._renewing()}  # gateways vouch for a dead one for minutes
        rivals = [
            each
            for each in desired.replicas.values()
            if each.settings and each.name in alive and not each.report.is_leaving
            if each.installs or not self._config.gateway_image
        ]
        newest = max(rivals, key=lambda each: (each.created or "~", each.name), default=None)
        return newest is not None and newest.announcement.key == self._key

    def _install(self, desired: Callable[[], Desired], on_failure: Callable[[], None]) -> float:
        """Returns the pause until the next pass, as `_place` does."""
        try:
            with self._client.session() as session:
                self._installer.mend(session, lambda: self._is_newest(desired()))
        except ApiError as error:
            self._installs.failed(error)
            on_failure()
            return min(self._period, self._backoff.after(error))
        self._installs.ended()
        self._backoff.reset()
        return self._period

    def _place(self, desired: Desired) -> float:
        gateways = desired.gateways
        in_use = [each.holder for each in gateways.known if each.key == gateways.choice.in_use]
        ready = list(islice((each for each in desired.nodes.values() if each.node.ready), 2))
        try:
            if desired.nodes:
                self._placement.mend(in_use, has_choice=len(ready) > 1)
        except ApiError as error:
            if error.status == 403 and error.action.startswith("list"):  # whoever withholds that means it
                return _PAUSE_WITHOUT_RIGHTS
            self._placements.failed(error)
        return self._period
