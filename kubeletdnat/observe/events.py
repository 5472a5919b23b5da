"""Kubernetes Events on Nodes, so that `kubectl describe node` shows a problem and its end."""

import hashlib
import time
from collections.abc import Callable, Container, Iterator, Mapping
from datetime import UTC, datetime
from itertools import islice
from typing import NamedTuple

import msgspec

from kubeletdnat.cluster.api.backoff import Backoff
from kubeletdnat.cluster.api.client import Client
from kubeletdnat.cluster.api.failures import UNDECODABLE, NotFoundError
from kubeletdnat.config import Config
from kubeletdnat.errors import ApiError, FailureLog
from kubeletdnat.observe.health import Pulse
from kubeletdnat.observe.metrics import Metrics
from kubeletdnat.plan.desired import Desired
from kubeletdnat.plan.problems import Problem
from kubeletdnat.plan.unreached import Cause, Unreached

# Where the kubelet and the controller manager put theirs.
_EVENTS = "/api/v1/namespaces/default/events"
PERIOD, MOST_PER_PERIOD = 2.0, 4
# Of one node: a few at once, and then one a minute.
_BURST, _INTERVAL = 4, 60.0
# The API server forgets an Event after an hour.
_REMINDER = 1800.0
# The replicas all see the same problem, within about this time.
_SAME_OCCURRENCE = 30.0
_CONFLICT = 409


class Namespace(NamedTuple):
    """That no gateway has a Lease is told once, of their namespace."""

    name: str


About = str | Namespace  # a node, by its name
Trouble = Problem | Unreached


class _Told(NamedTuple):
    problem: Trouble | None
    at: float
    paid_until: float


class Ledger:
    """Which Events are due. No I/O."""

    def __init__(self) -> None:
        self._told: dict[About, _Told] = {}
        self._seen: Mapping[About, Trouble] = {}

    def due(
        self, problems: Mapping[About, Trouble], nodes: Container[str], now: float
    ) -> Iterator[tuple[About, Trouble | None]]:
        """None stands for the end of a problem. What has lasted for only one look is not told."""
        seen, self._seen = self._seen, problems
        self._told = {
            name: told
            for name, told in self._told.items()
            if (isinstance(name, Namespace) or name in nodes) and (told.problem or told.paid_until > now)
        }
        # Those that have waited longest come first, so a few nodes that flap starve no other.
        for name in [*(problems.keys() - self._told.keys()), *self._told]:
            problem, told = problems.get(name), self._told.get(name)
            is_news = not told or problem != told.problem or (problem and now - told.at > _REMINDER)
            has_credit = not told or told.paid_until <= now + (_BURST - 1) * _INTERVAL
            if is_news and has_credit and problem == seen.get(name):
                yield name, problem

    def note(self, name: About, problem: Trouble | None, now: float) -> None:
        before = self._told.pop(name, None)
        self._told[name] = _Told(problem, now, max(now, before.paid_until if before else now) + _INTERVAL)


def _troubles(desired: Desired, config: Config) -> dict[About, Trouble]:
    """An agent speaks only of its own Node, or all would say the same."""
    names = (name for name in desired.problems if config.own_node in (None, name) and name in desired.nodes)
    found: dict[About, Trouble] = {name: desired.problems[name][0] for name in names}
    if (why := desired.why_unreached) and why.cause == Cause.NO_GATEWAY:
        found[Namespace(config.member_namespace)] = why
    return found


class _Metadata(msgspec.Struct, rename="camel"):
    resource_version: str


class _Event(msgspec.Struct, rename="camel"):
    metadata: _Metadata
    count: int = 0
    message: str = ""
    last_timestamp: datetime | None = None


def keep_recording(
    client: Client, look: Callable[[], Desired], config: Config, alive: Pulse, metrics: Metrics
) -> None:
    ledger, backoff, failures = Ledger(), Backoff(), FailureLog("cannot record an Event; trying again")
    while True:
        pause, desired = PERIOD, look()
        due = ledger.due(_troubles(desired, config), desired.nodes, time.monotonic())
        try:
            for name, problem in islice(due, MOST_PER_PERIOD):
                alive(120)
                _record(client, f"kubeletdnat-{config.role}", name, problem)
                ledger.note(name, problem, time.monotonic())
                backoff.reset()
                failures.ended()
        except ApiError as error:
            metrics.failed("events")
            failures.failed(error)
            pause = max(pause, backoff.after(error))
        alive(pause + 120)
        time.sleep(pause)


def _record(client: Client, component: str, about: About, problem: Trouble | None) -> None:
    """Each node and reason has one Event, which every replica can name. Repeats raise its count."""
    reason = f"NodeAccess{_reason(problem)}"
    involved = _involved(about)
    subject = about if isinstance(about, str) else f"namespace/{about.name}"
    digest = hashlib.sha256(f"{subject} {component} {reason}".encode()).hexdigest()[:16]
    name, now = f"{involved['name'][:200].rstrip('.-')}.{digest}", datetime.now(UTC)
    news = {
        "message": str(problem) if problem else "The problem is over",
        "lastTimestamp": now.strftime("%Y-%m-%dT%H:%M:%SZ"),
    }
    try:
        if not (old := _get(client, name)):
            event = {
                "metadata": {"name": name},
                "involvedObject": involved,
                "source": {"component": component},
                "type": "Warning" if problem else "Normal",
                "reason": reason,
                "firstTimestamp": news["lastTimestamp"],
                "count": 1,
            }
            client.call("POST", _EVENTS, body=news | event)
        elif old.message != news["message"] or not _is_recent(old, now):
            patch = {**news, "count": old.count + 1, "metadata": msgspec.to_builtins(old.metadata)}
            client.call("PATCH", f"{_EVENTS}/{name}", body=patch)
    except ApiError as error:
        if error.status != _CONFLICT:  # with another replica, which has said the same
            raise


def _get(client: Client, name: str) -> _Event | None:
    try:
        return msgspec.json.decode(client.call("GET", f"{_EVENTS}/{name}"), type=_Event)
    except UNDECODABLE:
        raise ApiError("cannot get events: the answer is not an Event") from None
    except NotFoundError:
        return None


def _reason(trouble: Trouble | None) -> str:
    if not trouble:
        return "Restored"
    name = trouble.reason.name if isinstance(trouble, Problem) else trouble.cause.name
    return name.title().replace("_", "")


def _involved(about: About) -> dict[str, str]:
    if isinstance(about, Namespace):
        return {"apiVersion": "v1", "kind": "Namespace", "name": about.name}
    # The kubelet too gives the Node's name as its uid, and kubectl looks for that.
    return {"apiVersion": "v1", "kind": "Node", "name": about, "uid": about}


def _is_recent(event: _Event, now: datetime) -> bool:
    at = event.last_timestamp
    return at is not None and abs(now.timestamp() - at.timestamp()) < _SAME_OCCURRENCE
