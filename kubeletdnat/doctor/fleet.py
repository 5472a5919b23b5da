"""Judging every control plane of a seed, by its replicas' metrics. The dashboard's table does the same."""

import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from kubeletdnat.cluster.api.client import Client, Session
from kubeletdnat.cluster.api.failures import OverdueError
from kubeletdnat.cluster.api.request import Request
from kubeletdnat.cluster.pods import Pod
from kubeletdnat.doctor.scrape import Scrape
from kubeletdnat.errors import ApiError

# So many pods may hang before any other has to wait. Each of ours answers within a second.
_MOST_AT_ONCE, _PATIENCE = 128, 2.5
_MOST_BYTES = 1 << 20
_TIME_TO_START = timedelta(minutes=2)


class Symptom(NamedTuple):
    """The sum of a metric's series, but for those with the label value `without`."""

    name: str
    detail: str
    metric: str
    without: str = ""
    is_zero: bool = False  # or else it is above that
    breaks: bool = True  # some call fails


# The causes come before their effects.
SYMPTOMS = (
    Symptom("tunnel-down", "its interface is missing or down", "vpn_interface_up", is_zero=True),
    Symptom("socket-down", "the egress socket does not answer", "egress_up", is_zero=True),
    Symptom("never-synced", "it has had no good round", "last_sync_timestamp_seconds", is_zero=True),
    Symptom("no-gateway", "no gateway answers it", "gateway_unreached"),
    Symptom("path-down", "no node answers its probe", "path_up", is_zero=True),
    Symptom("nodes-unreachable", "{} of its nodes miss the probe", "nodes_unreachable"),
    Symptom("nodes-not-programmed", "{} of its nodes get less than they should", "nodes", "programmed"),
    Symptom(
        "services-unreachable", "{} of its Services miss the probe", "services_unreachable", "no-backend"
    ),
    Symptom(
        "gateway-silent", "{} of its gateways are silent or leaving", "gateways", "answering", breaks=False
    ),
)
_METRICS = {"build_info", "backend_info", "nodes_reachable", *(each.metric for each in SYMPTOMS)}


class Problem(NamedTuple):
    name: str
    detail: str
    pod: str
    breaks: bool = True


class Row(NamedTuple):
    """Each count is that of the replica that is worst off. None if none can tell."""

    name: str
    replicas: int
    working: int
    gateways: int | None
    answering: int | None
    nodes: int | None
    reachable: int | None
    versions: list[str]
    problem: Problem | None

    @property
    def is_broken(self) -> bool:
        return bool(self.problem and self.problem.breaks)


def survey(client: Client, pods: list[Pod]) -> list[Row]:
    """The broken ones first."""
    by_control_plane: dict[str, dict[Pod, Scrape | ApiError]] = defaultdict(dict)
    pods = sorted((pod for pod in pods if pod.control_plane), key=lambda pod: pod.name)
    for pod, scrape in zip(pods, _scrape_all(client, pods), strict=True):
        if isinstance(scrape, ApiError) or "control-plane" in scrape.by("backend_info", "role"):
            by_control_plane[pod.control_plane][pod] = scrape
    rows = (_row(name, replicas) for name, replicas in by_control_plane.items())
    return sorted(rows, key=lambda row: (not row.is_broken, not row.problem, row.name))


def _scrape_all(client: Client, pods: list[Pod]) -> list[Scrape | ApiError]:
    """A thread keeps its connection, since making one costs more than a request."""
    own = threading.local()
    with (
        ExitStack() as sessions,
        ThreadPoolExecutor(
            _MOST_AT_ONCE,
            initializer=lambda: setattr(own, "session", sessions.enter_context(client.session())),
        ) as threads,
    ):
        found = list(threads.map(lambda pod: _scrape(own.session, pod), pods))
    asked = [each for pod, each in zip(pods, found, strict=True) if pod.addresses]
    if asked and all(isinstance(each, ApiError) and each.status for each in asked):
        raise ApiError(str(asked[0]))
    return found


def _scrape(session: Session, pod: Pod) -> Scrape | ApiError:
    """Through the API server's pod proxy. An error keeps its status if our access may be at fault."""
    if not pod.addresses:
        return ApiError("it is not running")
    namespace, name = pod.name.split("/")
    path = f"/api/v1/namespaces/{namespace}/pods/{name}:{pod.port}/proxy/metrics"
    try:
        page = session.fetch(Request("GET", path, most_bytes=_MOST_BYTES), _PATIENCE)
        scrape = Scrape(bytes(page), _METRICS)
        return scrape if scrape.by("backend_info", "role") else ApiError("its metrics are not ours")
    except ValueError:
        return ApiError("its metrics cannot be read")
    except ApiError as error:
        session.close()
        if isinstance(error, OverdueError):
            return ApiError("its sidecar does not answer in time")
        return error if error.status in (None, 401, 403, 429) else ApiError("its sidecar does not answer")


def _problem(pod: Pod, scrape: Scrape | ApiError) -> Problem | None:
    if isinstance(scrape, ApiError):
        return Problem("no-answer", str(scrape), pod.name)
    for symptom in SYMPTOMS:
        value = scrape.total(symptom.metric, symptom.without)
        if value is not None and (value == 0) == symptom.is_zero:
            return Problem(symptom.name, symptom.detail.format(value), pod.name, symptom.breaks)
    return None


def _is_out_of_service(pod: Pod) -> bool:
    """As in any rollout."""
    is_young = pod.created > f"{datetime.now(UTC) - _TIME_TO_START:%FT%TZ}"
    return pod.is_leaving or (pod.is_unready and is_young)


def _row(name: str, replicas: dict[Pod, Scrape | ApiError]) -> Row:
    replicas = {pod: scrape for pod, scrape in replicas.items() if not pod.has_ended} or replicas
    problems = {pod: _problem(pod, scrape) for pod, scrape in replicas.items()}
    working = [pod for pod, problem in problems.items() if not (problem and problem.breaks)]
    judged = [pod for pod in replicas if pod in working or not _is_out_of_service(pod)]
    judged = judged if working else list(replicas)
    order = ["no-answer", *(each.name for each in SYMPTOMS)]
    first = min(
        filter(None, map(problems.get, judged)), key=lambda each: order.index(each.name), default=None
    )
    scrapes = {pod: scrape for pod in judged if isinstance(scrape := replicas[pod], Scrape)}
    gateways = [found for each in scrapes.values() if (found := each.by("gateways", "state"))]
    reachable = (_reachable(scrape, problems[pod]) for pod, scrape in scrapes.items())
    return Row(
        name,
        len(replicas),
        len(working),
        max((sum(each.values()) for each in gateways), default=None),
        min((each.get("answering", 0) for each in gateways), default=None),
        max((each.total("nodes") or 0 for each in scrapes.values()), default=None),
        min((each for each in reachable if each is not None), default=None),
        sorted({version for each in scrapes.values() for version in each.by("build_info", "version")}),
        first,
    )


def _reachable(scrape: Scrape, problem: Problem | None) -> int | None:
    """The probe's count may be minutes older than an outage."""
    is_cut_off = problem and problem.name in ("tunnel-down", "socket-down", "no-gateway", "path-down")
    return 0 if is_cut_off else scrape.total("nodes_reachable")
