"""Connecting now and then to the Service of every webhook and aggregated API."""

import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from functools import partial

from chains.conntrack import Conntrack
from chains.errors import KernelError
from kubeletdnat.cluster import services
from kubeletdnat.cluster.api.client import Client
from kubeletdnat.cluster.services import Kind, Reader, Reference, Service, Use
from kubeletdnat.cluster.webhooks import Webhook, Write
from kubeletdnat.config import Config
from kubeletdnat.errors import FailureLog
from kubeletdnat.host.netlink import Netlink
from kubeletdnat.observe.blockers import Blocker, blockers, writes_of_a_new_gateway
from kubeletdnat.observe.dial import Result, Verdict, is_routed_into
from kubeletdnat.observe.gauges import Gauges
from kubeletdnat.observe.health import Pulse
from kubeletdnat.observe.probe import log_change
from kubeletdnat.observe.service_verdict import dial_targets, verdict_of
from kubeletdnat.plan.desired import Desired
from kubeletdnat.plan.targets import Target, name_of, targets_of

_SECONDS_TO_READ, _PATIENCE = 90.0, 15.0
_LEAST_PAUSE = 1.0
_MOST_ENDPOINTS = 2
# CRDs are large and rights seldom change, so those are asked for only in one pass of so many.
_FULL_PASS = 12

log = logging.getLogger(__name__)


class ServiceProbe:
    """On a thread of its own, so that a slow API server cannot delay the probe of the nodes."""

    def __init__(
        self, client: Client, desired: Callable[[], Desired], config: Config, gauges: Gauges, alive: Pulse
    ) -> None:
        self._client, self._desired, self._config = client, desired, config
        self._gauges, self._alive, self._conntrack = gauges, alive, Conntrack()
        self._uses: dict[Kind, list[Use]] = {}
        self._services: dict[Reference, Service] = {}
        self._refused: set[Kind] = set()
        self._incomplete: set[Kind] = set()
        self._verdicts: dict[Reference, Verdict] = {}
        self._webhooks: dict[Kind, list[Webhook]] = {}
        self._gateway_writes: tuple[Write, ...] = ()
        self._blockers: list[Blocker] = []

    def run(self) -> None:
        failures, period = FailureLog("the probe of Services failed"), self._config.probe_period
        for number in itertools.count():
            began = time.monotonic()
            self._alive(_SECONDS_TO_READ + 60)
            with self._client.session() as session:
                reader = Reader(session, _SECONDS_TO_READ, _PATIENCE)
                is_complete = self._read(reader, is_full=number % _FULL_PASS == 0)
                self._read_webhooks(reader)
            try:
                targets = self._needed()
                self._warn_of_blockers(targets)
                self._judge(targets)
                self._gauges.services = Counter(self._verdicts.values())
                self._gauges.are_services_listed = is_complete
                failures.ended()
            except KernelError as error:
                failures.failed(error)
            self._alive(period + 60)
            time.sleep(max(_LEAST_PAUSE, began + period - time.monotonic()))

    def _read(self, reader: Reader, *, is_full: bool) -> bool:
        """Whether all could be read. While the API server is away, what it last said stands."""
        if is_full:
            self._refused.clear()
        for kind in services.KINDS:
            is_known = kind == services.CONVERSION and kind in self._uses and not is_full
            if not (is_known or kind in self._refused):
                self._list(reader, kind)
        before = len(reader.unread)
        uses = [use for uses in self._uses.values() for use in uses]
        found = {service.reference: service for service in reader.services(uses)}
        errors = reader.unread[before:]
        if errors and not found and all(error.status == 403 for error in errors):
            self._refused, self._uses = set(services.KINDS), {}  # names are of no use without addresses
        named = {reference for reference, _ in uses}
        self._services = {key: old for key, old in self._services.items() if key in named} | found
        for error in reader.unread:
            log.debug("the probe cannot read all Services", extra={"fields": {"error": str(error)}})
        return not (errors or self._refused or self._incomplete)

    def _list(self, reader: Reader, kind: Kind) -> None:
        before = len(reader.unread)
        uses = reader.uses(kind)
        if errors := reader.unread[before:]:
            self._incomplete.add(kind)
            if errors[0].status == 403:
                self._refused.add(kind)
            if uses:
                self._uses[kind] = list(dict.fromkeys(self._uses.get(kind, []) + uses))
        else:
            self._incomplete.discard(kind)
            self._uses[kind] = uses

    def _read_webhooks(self, reader: Reader) -> None:
        self._webhooks |= reader.webhooks
        if any(reader.webhooks.values()) and (desired := self._desired()).expects_gateways:
            self._gateway_writes = writes_of_a_new_gateway(desired, self._config, reader)

    def _warn_of_blockers(self, targets: list[Target]) -> None:
        if not self._gateway_writes:
            return
        found = blockers(self._webhooks, self._gateway_writes, targets, self._desired(), self._config)
        for blocker in sorted(set(found) - set(self._blockers)):
            fields = {"webhook": blocker.webhook, "detail": str(blocker), "remedy": blocker.remedy}
            log.warning("a webhook could keep new gateways from starting", extra={"fields": fields})
        self._blockers = found
        self._gauges.blockers = Counter(blocker.match for blocker in found)

    def _needed(self) -> list[Target]:
        desired = self._desired()
        with closing(Netlink()) as netlink:
            is_routed = partial(is_routed_into, netlink, netlink.link(self._config.interface))
            return [
                target
                for service in self._services.values()
                for target in targets_of(service, desired, self._config, is_routed, _MOST_ENDPOINTS)
                if target.is_needed
            ]

    def _judge(self, targets: list[Target]) -> None:
        results: dict[Reference, list[Result]] = {key: [] for key in self._services}
        for target, result in dial_targets(targets, self._conntrack, partial(self._alive, 60)):
            if target.service:
                results[target.service.reference].append(result)
        before, self._verdicts = self._verdicts, {}
        for key, service in self._services.items():
            if found := verdict_of(service, results[key], self._config):
                log_change(
                    "a Service's probe result changed", before.get(key), found, service=name_of(service)
                )
                self._verdicts[key] = found.verdict
