"""List a resource, then follow it: client-go's reflector, cut down to slim values and real differences."""

from __future__ import annotations

import logging
import math
import random
import time
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Generic, NoReturn, Protocol, TypeVar

import msgspec

from kubeletdnat.cluster.api.backoff import Backoff
from kubeletdnat.cluster.api.failures import (
    GarbledError,
    OverdueError,
    StaleVersionError,
    UnreachableError,
    decode_answer,
    may_pass,
    refusal,
)
from kubeletdnat.cluster.api.objects import Metadata, Page
from kubeletdnat.cluster.api.request import Request
from kubeletdnat.cluster.decode import decode_node
from kubeletdnat.cluster.node import Node
from kubeletdnat.cluster.stream import Event, EventParser
from kubeletdnat.errors import ApiError, FailureLog

if TYPE_CHECKING:
    from kubeletdnat.cluster.api.client import Client, Session

PAGE_SIZE = 250
PAGE_TIMEOUT = 65.0  # the server's own limit is a minute
MAX_PAGES = 10_000
_RELIST_RETRY = 60.0
_SLACK = 60.0  # in a promise to be back: for a credential plugin, and for a CPU that is throttled
_SHORT_WATCH = 1.0
_STEADY_WATCH = 10.0
_REFUSALS_BEFORE_LIST = 3
# Between two watches we look for a restored etcd, which must be noticed within a minute.
_LONGEST_WATCH = 50.0

log = logging.getLogger(__name__)


class Named(Protocol):
    @property
    def name(self) -> str: ...


T = TypeVar("T", bound=Named)
Progress = Callable[[int, int | None], None]  # how many have come, and of how many


@dataclass(frozen=True)
class Resource(Generic[T]):
    plural: str
    path: str
    decode: Callable[[msgspec.Raw], tuple[str, T]]  # the resource version, and a value that may lack a name
    selector: str = ""
    name: str = ""  # of the one object to follow, so that a role need name no other
    is_optional: bool = False

    def does_without(self, error: ApiError) -> bool:
        """Whether a list that is turned down counts as empty, and is tried again without a word."""
        return self.is_optional and _is_refusal(error)

    def request(self, query: dict[str, str | int]) -> Request:
        query = {**query, "labelSelector": self.selector}
        query["fieldSelector"] = self.name and f"metadata.name={self.name}"
        return Request("GET", self.path, {key: value for key, value in query.items() if value})


def nodes(selector: str = "") -> Resource[Node]:
    return Resource("nodes", "/api/v1/nodes", decode_node, selector)


def list_all(
    client: Client,
    resource: Resource[T],
    timeout: float,
    progress: Progress | None = None,
    patience: float = PAGE_TIMEOUT,
) -> dict[str, T]:
    """One consistent list by name, tried until `timeout`.

    A timeout of 0 means one attempt, which waits `patience` for each page.
    """
    if timeout <= 0:
        return _list(client, resource, math.inf, progress, patience)[1]
    deadline = time.monotonic() + timeout
    backoff = Backoff()
    cause: ApiError | None = None
    while cause is None or time.monotonic() < deadline:
        try:
            return _list(client, resource, deadline, progress, PAGE_TIMEOUT)[1]
        except ApiError as error:
            # A server that has only just come up refuses everybody until it has read its roles.
            if not may_pass(error) and not (cause and error.status == 403):
                raise
            if cause is None or not isinstance(error, OverdueError):  # our own deadline explains less
                cause = error
            log.debug("list failed", extra={"fields": {"resource": resource.plural, "error": str(error)}})
            time.sleep(max(0.0, min(backoff.after(error), deadline - time.monotonic())))
    raise ApiError(f"gave up after {timeout:g}s: {cause}", status=cause.status)


def _list(
    client: Client, resource: Resource[T], deadline: float, progress: Progress | None, patience: float
) -> tuple[str, dict[str, T]]:
    """Names no version, so that the answer is current even from a replica that lags or a restored etcd."""
    found: dict[str, T] = {}
    token = ""
    with client.session() as session:
        for _ in range(MAX_PAGES):
            request = resource.request({"limit": PAGE_SIZE, "continue": token})
            timeout = min(patience, deadline - time.monotonic())
            page = _read_page(session.fetch(request, timeout), resource, found)
            remaining = page.remaining_item_count if page.next_page else 0
            if progress:
                progress(len(found), None if remaining is None else len(found) + remaining)
            if not page.next_page:
                return page.resource_version, found
            if page.next_page == token:
                break
            token = page.next_page
    raise GarbledError(f"cannot list {resource.plural}: the pages do not end")


def _read_page(body: bytearray, resource: Resource[T], found: dict[str, T]) -> Metadata:
    """Add a page's items to `found`. Nothing that is kept refers to `body`."""
    page = decode_answer(body, Page[msgspec.Raw], f"cannot list {resource.plural}: the answer is not a list")
    if not page.metadata.resource_version:
        raise GarbledError(f"cannot list {resource.plural}: the answer has no resource version")
    for _, value in map(resource.decode, page.items or ()):
        if value.name:
            found[value.name] = value
        else:
            log.debug("passed over an object without a name", extra={"fields": {"resource": resource.plural}})
    return page.metadata


@dataclass(eq=False)
class Watch(Generic[T]):
    """Keeps the last value of each object and delivers what differs: a new value, or None for one deleted.

    Every complete list is delivered, even if nothing differs. `alive(seconds)` is a promise to call it
    again within that time.
    """

    client: Client
    resource: Resource[T]
    deliver: Callable[[dict[str, T | None]], None]
    _: KW_ONLY
    silence: float = 90
    relist_period: float = 3600
    on_contact: Callable[[], None]
    on_failure: Callable[[str], None]
    alive: Callable[[float], None]

    def __post_init__(self) -> None:
        self._known: dict[str, T] = {}
        self._version = ""
        self._list_due = -math.inf
        self._refusals = 0
        self._is_fresh = False  # the version is that of a list just now
        self._session: Session | None = None
        self._is_doubted = False
        self._backoff = Backoff()
        new_log = partial(FailureLog, repeat=60, resource=self.resource.plural)
        self._failures = {
            step: new_log(f"{step} failed; trying again", f"{step} works again") for step in ("list", "watch")
        }

    def run(self) -> NoReturn:
        while True:
            pause = self.step()
            if pause:
                self.alive(pause + _SLACK)
                time.sleep(pause)

    def step(self) -> float:
        """One list or one watch, whichever is due. Returns the seconds to wait before the next."""
        if self._is_doubted:
            self._is_doubted, self._list_due = False, -math.inf
        return self._try_list() if time.monotonic() >= self._list_due else self._try_watch()

    def doubt(self) -> None:
        """From any thread, which has seen what this watch has not: list again."""
        self._is_doubted = True
        if session := self._session:
            session.hang_up()

    def _try_list(self) -> float:
        self.alive(PAGE_TIMEOUT + _SLACK)
        try:
            version, found = _list(
                self.client, self.resource, math.inf, lambda *_: self._heard(PAGE_TIMEOUT), PAGE_TIMEOUT
            )
        except ApiError as error:
            pause = self._backoff.after(error)
            if self.resource.does_without(error):
                self.deliver({})
            else:
                self._report("list", error)
            if self._list_due == -math.inf:
                return pause
            # This list was only a precaution, and a server too busy for it may still serve the watch.
            self._list_due = time.monotonic() + max(pause, min(_RELIST_RETRY, self.relist_period))
            return 0.0
        changes: dict[str, T | None] = dict.fromkeys(self._known.keys() - found.keys())
        changes.update((name, value) for name, value in found.items() if self._known.get(name) != value)
        self.deliver(changes)
        # Equal values stay the objects that the receiver holds too.
        self._known = {name: value if name in changes else self._known[name] for name, value in found.items()}
        self._version, self._refusals, self._is_fresh = version, 0, True
        self._list_due = time.monotonic() + self.relist_period * random.uniform(0.9, 1.1)
        self._failures["list"].ended()
        return 0.0

    def _try_watch(self) -> float:
        began, version = time.monotonic(), self._version
        try:
            self._follow()
            if self._version == version and time.monotonic() < min(began + _SHORT_WATCH, self._list_due):
                raise ApiError(f"the watch of {self.resource.plural} ended at once, with nothing new")
        except ApiError as error:
            if self._is_doubted:
                return 0.0
            if time.monotonic() - began >= _STEADY_WATCH:
                self._start_afresh()
            return self._recover(error, advanced=self._version != version)
        self._start_afresh()
        return 0.0

    def _start_afresh(self) -> None:
        self._backoff.reset()
        self._refusals = 0

    def _recover(self, error: ApiError, *, advanced: bool) -> float:
        if isinstance(error, StaleVersionError):  # routine after a compaction or a restart
            log.info(
                "listing again", extra={"fields": {"resource": self.resource.plural, "cause": str(error)}}
            )
        elif not self.resource.does_without(error):
            self._report("watch", error)
        self._refusals += _is_refusal(error)
        has_lost_its_place = isinstance(error, StaleVersionError | GarbledError)
        # A server that was away may return with an older etcd, which can catch up with our version.
        is_worth_a_list = isinstance(error, UnreachableError) and len(self._known) <= PAGE_SIZE
        # Where watches are turned down but lists are not, listing keeps the rules right, if slowly.
        if has_lost_its_place or is_worth_a_list or self._refusals >= _REFUSALS_BEFORE_LIST:
            self._list_due = -math.inf
        elif advanced and error.status is None:  # the server works, and only this connection did not
            self._start_afresh()
            return 0.0
        return self._backoff.after(error)

    def _follow(self) -> None:
        """Apply the events of one watch, until the server ends it or a list is due."""
        parser = EventParser()
        self.alive(self.silence + _SLACK)
        with self.client.session() as session:
            self._session, was_fresh, self._is_fresh = session, self._is_fresh, False
            if not was_fresh:
                self._check_version(session)
            chunks = session.stream(self._watch_request(), self.silence)
            if self._is_doubted:
                return
            # The first part of an event may take one silence, and the rest another.
            self._heard(2 * self.silence)
            last_event = time.monotonic()
            for chunk in chunks:
                any_event = self._apply(parser.feed(chunk))
                now = time.monotonic()
                if any_event:
                    self._heard(2 * self.silence)
                    last_event = now
                elif now - last_event > self.silence:
                    raise OverdueError(f"the watch of {self.resource.plural} drips, and no event completes")
                if now >= self._list_due:
                    return
        if parser.inside_event:
            raise ApiError(f"the watch of {self.resource.plural} ended inside an event")
        self._failures["watch"].ended()

    def _check_version(self, session: Session) -> None:
        """A restored etcd goes back in time, and a watch from its future waits without any error."""
        request = replace(self.resource, selector="").request({"limit": 1})
        try:
            current = _read_page(session.fetch(request, self.silence), self.resource, {}).resource_version
        except ApiError as error:
            if error.status is None:
                raise
            return  # a server that turns this down may still serve the watch
        # Versions are whole numbers, which compare by their length first.
        if (len(current), current) < (len(self._version), self._version):
            raise StaleVersionError(f"the server has gone back from version {self._version} to {current}")
        self.alive(self.silence + _SLACK)

    def _watch_request(self) -> Request:
        # A server with nothing new may send no bookmark either. Asked to hang up before our patience
        # ends, a healthy one is never silent for that long.
        seconds = min(self.silence * 0.85, _LONGEST_WATCH) * random.uniform(0.85, 1)
        seconds = min(seconds, self._list_due - time.monotonic() + 1)
        return self.resource.request(
            {
                "watch": "true",
                "resourceVersion": self._version,
                "allowWatchBookmarks": "true",
                "timeoutSeconds": max(1, int(seconds)),
            }
        )

    def _apply(self, events: Iterable[Event]) -> bool:
        """Deliver what the events change, even if an error follows them. Returns whether there were any."""
        changes: dict[str, T | None] = {}
        any_event = False
        try:
            for event in events:
                self._version = self._note(event, changes) or self._version
                any_event = True
        finally:
            if changes:
                self.deliver(changes)
        if any_event:
            self._failures["watch"].ended()
        return any_event

    def _note(self, event: Event, changes: dict[str, T | None]) -> str:
        """Add an event's effect, if it has any, to `changes`. Returns its resource version."""
        if event.type == "ERROR":
            raise refusal(f"watch {self.resource.plural}", bytes(event.object))
        version, value = self.resource.decode(event.object)
        if event.type == "BOOKMARK" or not value.name:  # it stands for nothing that we know
            return version
        if event.type == "DELETED":
            if self._known.pop(value.name, None) is not None:
                changes[value.name] = None
        elif self._known.get(value.name) != value:
            changes[value.name] = self._known[value.name] = value
        return version

    def _heard(self, patience: float) -> None:
        self.on_contact()
        self.alive(patience + _SLACK)

    def _report(self, step: str, error: ApiError) -> None:
        self._failures[step].failed(error)
        self.on_failure(step)


class NewWatch(Protocol):
    def __call__(
        self, name: str, resource: Resource[T], deliver: Callable[[dict[str, T | None]], None]
    ) -> Watch[T]: ...


def _is_refusal(error: ApiError) -> bool:
    """429 is left out: a list is the last thing that a busy server needs."""
    return error.status not in (None, 429)
