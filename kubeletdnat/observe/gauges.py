"""The metrics that say how things stand. A scrape reads them, and takes no lock of the loop's."""

import platform
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from kubeletdnat import __version__
from kubeletdnat.cluster.webhooks import Match
from kubeletdnat.config import Config
from kubeletdnat.egress import protocol
from kubeletdnat.observe.dial import Verdict
from kubeletdnat.observe.logs import StderrHandler
from kubeletdnat.plan.problems import Reason
from kubeletdnat.plan.seed import Seed, State
from kubeletdnat.router.handshakes import Result
from kubeletdnat.sync.census import Census
from kubeletdnat.sync.status import Status
from kubeletdnat.wireguard import wg

_NODE_STATES = (*Reason, "programmed", "pending")
_GATEWAY_STATES = "answering", "leaving", "silent"
_NOT_REACHED = Verdict.WRONG_PATH, Verdict.REFUSED, Verdict.NO_ANSWER
_SERVICE_NOT_REACHED = (*_NOT_REACHED, Verdict.NOT_CARRIED, Verdict.NO_BACKEND)


class Gauges(Collector):
    """The loop and the probes replace these values, and never change one in place."""

    def __init__(self, config: Config, status: Status) -> None:
        self._config, self.status = config, status
        self.synced_at = self.api_heard_at = 0.0
        self.read_round_trips: Callable[[], Mapping[str, float]] = dict
        self.read_unheard: Callable[[], set[str]] = set
        self.nodes: Counter[Verdict] = Counter()
        self.is_path_up: bool | None = None  # until the probe has tried
        self.services: Counter[Verdict] = Counter()
        self.are_services_listed = False
        self.blockers: Counter[Match] = Counter()

    def collect(self) -> Iterator[Metric]:
        yield from self._state(status := self.status)
        if not self._config.role.serves_a_seed:
            yield from _tunnel(status)
        if self._config.probe_period:
            yield from self._probes()
        if self._config.wireguard:
            yield from _peers(status)
            yield from _gateways(status, self.read_round_trips(), self.read_unheard())
        if self._config.has_socket:
            yield from _egress(self._config.egress_socket or "")

    def _state(self, status: Status) -> Iterator[Metric]:
        versions = {"version": __version__, "python": platform.python_version()}
        yield _gauge("build_info", "The version, in labels.", 1, **versions)
        text = "The backend and role, in labels."
        yield _gauge("backend_info", text, 1, backend=status.backend, role=str(self._config.role))
        yield _gauge("last_sync_timestamp_seconds", "When the kernel was last known right.", self.synced_at)
        text = "When the API server last answered."
        yield _gauge("last_api_contact_timestamp_seconds", text, self.api_heard_at)
        text = "Log records that nobody read in time."
        yield CounterMetricFamily("kubeletdnat_log_records_dropped", text, StderrHandler.dropped)

    def _probes(self) -> Iterator[Metric]:
        for name, those, verdicts, reasons in (
            ("nodes", "Nodes", self.nodes, _NOT_REACHED),
            ("services", "Services of webhooks and aggregated APIs", self.services, _SERVICE_NOT_REACHED),
        ):
            text = f"{those} that the probe reached by the right path."
            yield _gauge(f"{name}_reachable", text, verdicts[Verdict.REACHED])
            text = f"{those} that the probe did not reach."
            yield _counts(f"{name}_unreachable", text, "reason", reasons, verdicts)
        yield _gauge("path_up", "Whether any node answers the probe.", bool(self.is_path_up))
        yield _gauge("services_listed", "Whether the probe could read them all.", self.are_services_listed)
        text = "Webhooks behind the gateways that could keep a new gateway from starting."
        matches = {"certain": self.blockers[Match.CERTAIN], "possible": self.blockers[Match.POSSIBLE]}
        yield _counts("blocking_webhooks", text, "match", matches, matches)


class RouterGauges(Collector):
    def __init__(self, seed: Callable[[], Seed], census: Census, handshakes: Mapping[Result, int]) -> None:
        self._seed, self._census, self._handshakes = seed, census, handshakes

    def collect(self) -> Iterator[Metric]:
        seed, flows = self._seed(), {"yes": self._census.answered, "no": self._census.unanswered}
        states = Counter(map(seed.state, seed.sidecars.values()))
        yield _counts(
            "router_pods", "Control planes' pods, by whether we can route to them.", "state", State, states
        )
        yield _counts("router_flows", "Flows that we have routed, and that last.", "answered", flows, flows)
        text = "Handshakes that came on a new flow."
        family = CounterMetricFamily("kubeletdnat_router_handshakes", text, labels=["result"])
        for result, number in self._handshakes.items():
            family.add_metric([result], number)
        yield family


def _tunnel(status: Status) -> Iterator[Metric]:
    yield _gauge("rules", "Translations in the kernel.", status.rules)
    is_up = status.network.tunnel_state == "up"
    yield _gauge("vpn_interface_up", "Whether the VPN interface is up and has a carrier.", is_up)
    text = "Routes left out because they would cut a lifeline."
    yield _gauge("routes_refused", text, len(status.refusals))
    text = "Nodes, programmed or by their first problem."
    yield _counts("nodes", text, "state", _NODE_STATES, status.nodes)


def _peers(status: Status) -> Iterator[Metric]:
    now, peers = time.time(), status.live_peers.values()
    states = Counter(wg.handshake_state(peer, now) for peer in peers)
    # The interface is read at each resync, and knows of no handshake with a peer added since.
    states["never"] += max(0, status.peers - len(peers))
    text = "WireGuard peers, by their last handshake."
    yield _counts("peers", text, "handshake", wg.HANDSHAKE_STATES, states)
    age = now - min((peer.handshake for peer in peers if peer.handshake), default=now)
    yield _gauge("peer_handshake_age_seconds", "Age of the oldest last handshake among the peers.", age)


def _gateways(status: Status, round_trips: Mapping[str, float], unheard: set[str]) -> Iterator[Metric]:
    choice, labels = status.gateways.choice, ("gateway", "holder")
    choice = choice._replace(health=choice.health._replace(answering=choice.health.answering - unheard))
    gateways = status.gateways._replace(choice=choice)
    text = "Gateways that have a Lease, by what our checks find."
    yield _counts("gateways", text, "state", _GATEWAY_STATES, Counter(map(gateways.state, gateways.known)))
    lanes = {key: lane for lane in (choice.lane.other, choice.lane) if (key := choice.holders[lane])}
    for name, text, keys in (
        ("up", "Whether the gateway answers our checks.", choice.health.answering),
        ("in_use", "Whether our new connections go to this gateway.", {choice.in_use}),
        ("failing", "Whether it misses a kubelet that another gateway reaches.", choice.health.failing),
        ("draining", "Whether we have streams there that we would rather not.", choice.draining),
    ):
        family = _labelled(f"gateway_{name}", text, *labels)
        for gateway in gateways.known:
            family.add_metric([gateway.name, gateway.holder], gateway.key in keys)
        yield family
    for name, text, values in (
        ("lane", "The lane that leads to this gateway, if one does.", lanes),
        ("round_trip_seconds", "Smoothed round-trip time of our checks.", round_trips),
    ):
        family = _labelled(f"gateway_{name}", text, *labels)
        for gateway in (each for each in gateways.known if each.key in values):
            family.add_metric([gateway.name, gateway.holder], values[gateway.key])
        yield family
    text = "Whether this replica needs a gateway, and none answers."
    yield _gauge("gateway_unreached", text, bool(status.why_unreached))
    text = "Moves away from a gateway that fell silent, failed or vanished."
    yield CounterMetricFamily("kubeletdnat_gateway_failovers", text, choice.failovers)


def _egress(path: str) -> Iterator[Metric]:
    tally = None
    with suppress(OSError):
        tally = protocol.read_tally(path, timeout=1)
    yield _gauge("egress_up", "Whether the egress socket answers.", bool(tally))
    if not tally:
        return
    yield _gauge("egress_streams", "Connections that are open through the egress socket.", tally["streams"])
    text = "Dials that were begun afresh, since their way changed."
    yield CounterMetricFamily("kubeletdnat_egress_retries", text, tally["retries"])
    text = "The API server's calls at the egress socket."
    dials = CounterMetricFamily("kubeletdnat_egress_dials", text, labels=("target", "result"))
    times = HistogramMetricFamily(
        "kubeletdnat_egress_dial_seconds", "Time to answer them.", labels=["target"]
    )
    bounds = [*map(str, map(float, protocol.BUCKETS)), "+Inf"]
    for target, results in tally["results"].items():
        for result, number in results.items():
            dials.add_metric([target, result], number)
        buckets = list(zip(bounds, accumulate(tally["buckets"][target]), strict=True))
        times.add_metric([target], buckets, tally["seconds"][target])
    yield from (dials, times)


def _gauge(name: str, text: str, value: float, **labels: str) -> Metric:
    family = _labelled(name, text, *labels)
    family.add_metric(list(labels.values()), value)
    return family


def _counts(name: str, text: str, label: str, values: Iterable[str], counts: Mapping[Any, int]) -> Metric:
    """A series for each of the label's values, even if its count is zero."""
    family = _labelled(name, text, label)
    for value in values:
        family.add_metric([str(value)], counts.get(value, 0))
    return family


def _labelled(name: str, text: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"kubeletdnat_{name}", text, labels=labels)
