"""The loop. It sleeps until there are observations, the kernel announces a change, or a step is due.

It alone plans and writes. The other threads feed its inbox, or read the last `Desired` and `Status`.
"""

import gc
import importlib
import logging
import math
import os
import random
import select
import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from chains.errors import KernelError
from kubeletdnat import __version__
from kubeletdnat.cluster.api.client import Client
from kubeletdnat.cluster.pods import ANSWER_PATH, Answer
from kubeletdnat.cluster.snapshot import connect
from kubeletdnat.config import Config
from kubeletdnat.controller.inbox import Inbox
from kubeletdnat.controller.pacing import EventSource, cpu_seconds
from kubeletdnat.controller.sources import Sources, awaited
from kubeletdnat.controller.threads import Threads
from kubeletdnat.egress.keeper import Keeper
from kubeletdnat.errors import FailureLog
from kubeletdnat.install.tending import Tending
from kubeletdnat.observe import server
from kubeletdnat.observe.events import keep_recording
from kubeletdnat.observe.gauges import RouterGauges
from kubeletdnat.observe.health import Health
from kubeletdnat.observe.metrics import Metrics
from kubeletdnat.observe.probe import Probe
from kubeletdnat.observe.service_probe import ServiceProbe
from kubeletdnat.plan.calls import Call, calls_to
from kubeletdnat.plan.observations import Observations
from kubeletdnat.sync.kernel import Kernel
from kubeletdnat.sync.outcomes import Step, Trigger
from kubeletdnat.sync.round import Round
from kubeletdnat.wireguard import consultation

if TYPE_CHECKING:
    from kubeletdnat.controller.router import Router

# Every tool has a shorter deadline, so a round that takes longer than this is stuck.
LONGEST_ROUND = 600.0
FULL_READ_PERIOD = 3600.0
_RETRY_PAUSE, _DRAIN_LOOK_PERIOD = 1.0, 0.1
# While there is no list, as without our role, webhooks must work all the same: one may guard the mending.
_PREPARE_PERIOD = 2.0

log = logging.getLogger(__name__)


class Controller:
    def __init__(self, config: Config) -> None:
        self._config, client = config, None if _is_kubeconfig_to_come(config) else connect(config)
        self._listener = server.listen(*config.metrics_address) if config.metrics_address else None
        self._kernel = Kernel(config, makes_key=True, is_patient=True)
        self._round = Round(config, self._kernel)
        self._metrics, self._health = Metrics(config, self._round.status), Health(config.ready_timeout)
        self._inbox = Inbox(awaited(config))
        self._threads = Threads(on_death=self._inbox.wake)
        self._serve()
        self._client = client or self._wait_for_the_kubeconfig()
        key = self._kernel.public_key
        self._sources = Sources(config, self._client, key, self._inbox, self._metrics, self._health)
        self._mesh, self._router = self._sources.mesh, self._make_router()
        self._events = [EventSource(descriptor) for descriptor in self._kernel.watch()]
        # Where nothing announces damage to our rules, the repair too must fall within the period.
        self._resync_period = config.resync_period / (1 if len(self._events) > 1 else 2)
        self._next_resync = self._next_full_read = math.inf
        self._has_begun = self._has_turned_ready = self._is_asked_to_leave = False
        if config.log_debug:
            importlib.import_module("deepdiff")  # now, since descriptors may be short when it is needed

    def run(self) -> None:
        """Returns only once a gateway that was asked to leave has drained."""
        self._start()
        self._wait_for_the_cluster()
        alive = self._health.pulse("sync")
        self._next_resync = time.monotonic() + self._resync_period
        self._next_full_read = time.monotonic() + FULL_READ_PERIOD
        while not (self._is_asked_to_leave and self._mesh and self._mesh.drain(self._round.status.lost)):
            alive(self._config.resync_period + LONGEST_ROUND)
            next_look = time.monotonic() + _DRAIN_LOOK_PERIOD if self._is_asked_to_leave else math.inf
            self._turn(self._sleep(min(self._round.next_due(), self._next_resync, next_look), self._events))

    def stop(self) -> None:
        """For a signal's handler. A gateway drains first, unless this is the second signal."""
        if self._is_asked_to_leave or not (self._mesh and self._mesh.must_drain):
            sys.exit(0)
        self._is_asked_to_leave = True
        self._inbox.wake()

    def leave(self) -> None:
        """Before the process ends."""
        if self._mesh:
            self._mesh.leave()

    def _turn(self, ready: list[EventSource]) -> None:
        now, cpu = time.monotonic(), cpu_seconds() if ready else 0.0
        if self._inbox.due() <= now:
            observations, since = self._inbox.take()
            self._metrics.observed(since)
            self._round.observe(observations)
        self._round.hear_tunnel()
        if self._next_resync <= now:
            self._resync(now)
        for source in ready:
            if trigger := self._kernel.hear(source.descriptor):
                self._round.trigger(trigger)
            if trigger == Trigger.NETWORK_CHANGED and self._mesh:
                self._mesh.hear_network()
        status = self._round.run(now)
        self._metrics.record(status, time.monotonic() - now)
        self._sources.follow(status)
        if self._round.hear_tunnel():
            self._inbox.wake()  # the status must tell, even if no step is due
        if not self._has_begun and status.is_programmed and self._round.desired.has_joined:
            self._begin()
        if self._has_begun and not self._has_turned_ready and (not self._mesh or self._mesh.is_ready):
            self._turn_ready()
        for source in ready:
            source.handled(time.monotonic(), cpu_seconds() - cpu)

    def _resync(self, now: float) -> None:
        self._next_resync = now + self._resync_period
        self._round.observe(self._sources.poll(Observations()))
        self._round.trigger(Trigger.RESYNC)
        if self._next_full_read <= now:
            self._next_full_read = now + FULL_READ_PERIOD
            self._round.trigger(Trigger.FULL_READ)

    def _sleep(self, until: float, events: list[EventSource]) -> list[EventSource]:
        """Or until the inbox is due. Returns the sources that have events."""
        now = time.monotonic()
        heard = {source.descriptor: source for source in events if source.muted_until <= now}
        until = min(
            until, self._inbox.due(), *(each.muted_until for each in events if each.muted_until > now)
        )
        timeout = None if until == math.inf else max(0.0, until - now)
        ready, _, _ = select.select([self._inbox.descriptor, *heard], [], [], timeout)
        if self._inbox.descriptor in ready:
            self._inbox.acknowledge()
        self._threads.check()
        return [heard[descriptor] for descriptor in ready if descriptor in heard]

    def _serve(self) -> None:
        """The socket comes first: the API server starts once /healthz answers."""
        config, health = self._config, self._health
        if config.has_socket:
            keeper = Keeper(config.egress_socket or "", config.interface, self._round.desired)
            self._round.on_plan, failed = keeper.follow, partial(self._metrics.failed, "relay")
            self._threads.start("relay", partial(keeper.run, failed, health.pulse("relay")))
        if self._listener:
            pages = {"/metrics": self._metrics.page, "/healthz": health.healthz, "/readyz": health.readyz}
            if config.wireguard and config.role.dials:
                pages[ANSWER_PATH] = self._answer_a_router
            self._threads.start("http", partial(server.serve, self._listener, pages))

    def _make_router(self) -> "Router | None":
        if not (census := self._kernel.census):
            return None
        from kubeletdnat.controller.router import Router  # which needs asyncio, and nobody else here does

        router = Router(
            self._config, lambda: self._round.desired.seed, self._sources, self._inbox, self._health
        )
        self._metrics.registry.register(
            RouterGauges(lambda: self._round.desired.seed, census, router.results)
        )
        return router

    def _answer_a_router(self) -> tuple[int, str]:
        is_unreached = bool(self._round.status.why_unreached)
        return 200, str(Answer(self._round.public_key or "", self._config.listen_port, is_unreached))

    def _wait_for_the_kubeconfig(self) -> Client:
        log.warning("waiting for the kubeconfig", extra={"fields": {"file": self._config.kubeconfig}})
        while _is_kubeconfig_to_come(self._config):
            self._sleep(time.monotonic() + _RETRY_PAUSE, [])
        return connect(self._config)

    def _start(self) -> None:
        backend, why, *_ = self._round.status
        fields = {"version": __version__, "role": self._config.role, "server": self._client.server}
        log.info("starting", extra={"fields": fields})
        log.info("chose a backend", extra={"fields": {"backend": backend, "why": why}})
        if self._config.wireguard and self._config.role.relays:
            flags = sys.argv[2:]  # after `run`
            self._threads.start("consultation", partial(consultation.serve, self._config.interface, flags))
        if self._config.wireguard:
            tunnel, failed = self._kernel.tunnel, partial(self._metrics.failed, Step.FLOWS)
            self._metrics.gauges.read_round_trips = tunnel.round_trips
            self._metrics.gauges.read_unheard = tunnel.unheard
            self._threads.start(
                "tunnel", partial(tunnel.run, self._inbox.wake, failed, self._health.pulse("tunnel"))
            )
        for name, loop in (self._router or self._sources).loops().items():
            self._threads.start(name, loop)

    def _wait_for_the_cluster(self) -> None:
        """No Node is translated before the first complete list, nor in a mesh before we are part of it."""
        failures, retry_at = FailureLog("cannot prepare the network", level=logging.ERROR), 0.0
        has_said_why = False
        while True:
            if retry_at <= time.monotonic():
                try:
                    self._round.drop_stale_routes()
                    self._round.observe(self._sources.poll(Observations()))  # which may need DNS
                    self._round.prepare(with_routes=self._config.has_socket)
                    retry_at = (
                        time.monotonic() + _PREPARE_PERIOD if self._config.remote_networks else math.inf
                    )
                except (KernelError, OSError) as error:
                    failures.failed(error)
                    self._metrics.failed(Step.ROUTES)
                    retry_at = time.monotonic() + _RETRY_PAUSE
            if self._inbox.due() <= time.monotonic():
                if self._plan_the_fleet():
                    return
                if self._config.own_node and not has_said_why:
                    log.warning("waiting for our own Node", extra={"fields": {"node": self._config.own_node}})
                    has_said_why = True
            self._sleep(retry_at, [])

    def _plan_the_fleet(self) -> bool:
        """Returns whether we may begin. The plan has no cycles, and searching it would stall a change."""
        observations = self._sources.poll(self._inbox.take()[0])
        gc.disable()
        # A gateway writes its rules first, and joins afterwards.
        if may_begin := self._round.observe(observations).has_joined or self._config.role.relays:
            gc.freeze()
        gc.enable()
        return may_begin

    def _turn_ready(self) -> None:
        self._has_turned_ready, desired = True, self._round.desired
        self._health.turn_ready()
        log.info("ready", extra={"fields": {"nodes": len(desired.nodes), "rules": desired.rules}})

    def _begin(self) -> None:
        """After the first good round."""
        self._has_begun, gauges = True, self._metrics.gauges
        if self._mesh and self._config.role.dials:
            tending = Tending(
                self._config, self._client, self._round.public_key or "", self._mesh.roster.renewing
            )
            run = partial(tending.run, lambda: self._round.desired, partial(self._metrics.failed, "install"))
            self._threads.start("gateways", partial(run, self._health.pulse("gateways")))
        for name, loop in self._router.servers().items() if self._router else ():
            self._threads.start(name, loop)
        if self._config.events:
            record = partial(keep_recording, self._client, lambda: self._round.desired, self._config)
            self._threads.start("events", partial(record, self._health.pulse("events"), self._metrics))
        if self._config.probe_period:
            probe = Probe(self._config.probe_period, self._calls, gauges, self._health.pulse("probe"))
            self._threads.start("probe", probe.run)
        if self._config.probe_period and self._config.remote_networks:
            alive = self._health.pulse("service-probe")
            services = ServiceProbe(self._client, lambda: self._round.desired, self._config, gauges, alive)
            self._threads.start("service-probe", services.run)

    def _calls(self) -> Iterator[Call]:
        """What the probe dials. A node that is not Ready is known to be down, and would only page twice."""
        names = list(self._round.desired.nodes)
        for name in random.sample(names, len(names)):
            planned = self._round.desired.nodes.get(name)  # as it is now, since a pass takes minutes
            yield from calls_to(planned, self._config) if planned and planned.node.ready else ()


def _is_kubeconfig_to_come(config: Config) -> bool:
    """Some platforms make it only once the API server runs, and that waits for our socket."""
    return config.has_socket and bool(config.kubeconfig) and not os.path.exists(config.kubeconfig or "")
