"""Where the sidecar's observations come from. A new kind needs a source here, and a use in the plan."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

import msgspec

from kubeletdnat.cluster import watch
from kubeletdnat.cluster.api.client import Client
from kubeletdnat.cluster.member import KINDS
from kubeletdnat.cluster.node import Node
from kubeletdnat.config import Config
from kubeletdnat.controller.inbox import Inbox
from kubeletdnat.observe.health import Health
from kubeletdnat.observe.metrics import Metrics
from kubeletdnat.plan.observations import ApiServer, Observations
from kubeletdnat.plan.seed import Sidecar
from kubeletdnat.sync.outcomes import Step
from kubeletdnat.sync.status import Status
from kubeletdnat.wireguard.membership import Listener, Membership, Standing

T = TypeVar("T", bound=watch.Named)


def awaited(config: Config) -> list[type]:
    """The kinds that must be listed whole before the first plan."""
    if config.role.serves_a_seed:
        return [Sidecar]
    return [Node, *(KINDS[label] for label in config.watched_leases)]


class Sources:
    def __init__(
        self,
        config: Config,
        client: Client,
        public_key: str | None,
        inbox: Inbox,
        metrics: Metrics,
        health: Health,
    ) -> None:
        self._config, self._client, self._metrics, self._health = config, client, metrics, health
        self._inbox = inbox
        listener = Listener(partial(metrics.failed, "announce"), health.hold, self._inbox.wake)
        self.mesh = (
            Membership(config, client, public_key, self.watch, self._inbox.put, listener)
            if public_key
            else None
        )

    def loops(self) -> dict[str, Callable[[], None]]:
        """Each needs a thread. By name."""
        loops: dict[str, Callable[[], None]] = {
            "nodes": self.watch("nodes", watch.nodes(str(self._config.selector or "")), self._hear_nodes).run
        }
        if mesh := self.mesh:
            loops |= mesh.roster.watches()
            loops["announce"] = partial(mesh.keep_announcing, self._health.pulse("announce"))
            loops["expiry"] = partial(mesh.roster.keep_expiring, self._health.pulse("expiry"), mesh.bury)
        return loops

    def follow(self, status: Status) -> None:
        """What we announce depends on the last round."""
        if self.mesh and status.is_programmed:
            troubles = [f"{step}: {error}" for step, error in status.failures.items()] + [*status.refusals]
            report = msgspec.structs.replace(
                status.report, hears=tuple(sorted(status.hears)), trouble="; ".join(troubles)
            )
            self.mesh.follow(Standing(report, bool(status.peers), Step.FORWARDING not in status.failures))

    def poll(self, observations: Observations) -> Observations:
        """Adds what has no thread to deliver it."""
        return observations.set(ApiServer(self._client.endpoints()))

    def _hear_nodes(self, changes: Mapping[str, Node | None]) -> None:
        self._inbox.put(Node, changes)
        if self.mesh:
            self.mesh.hear_nodes(changes)

    def watch(
        self, name: str, resource: watch.Resource[T], deliver: Callable[[dict[str, T | None]], None]
    ) -> watch.Watch[T]:
        return watch.Watch(
            self._client,
            resource,
            deliver,
            silence=self._config.watch_timeout,
            relist_period=self._config.relist_period,
            on_contact=self._metrics.touch_api,
            on_failure=self._metrics.failed,
            alive=self._health.pulse(name),
        )
