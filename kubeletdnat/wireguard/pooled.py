"""Closing pooled connections on a lane that we have left, or the next webhook calls would use them.

TCP does not say which are pooled. We take for one what is not to a kubelet, and has had a prompt answer to
the last thing that it sent. Its client dials again, and no call fails.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from kubeletdnat.config import Config
from kubeletdnat.host import sockets
from kubeletdnat.host.sockets import Stream
from kubeletdnat.plan.desired import Desired

# In milliseconds. Data that comes longer after a request is a download or a watch.
_PROMPT, _AT_REST = 2000, 100
# A busy connection rests for only a millisecond or so. So we watch some closely, for a while.
_LOOK_PERIOD, _LONGEST_LOOK_PERIOD, _MOST_WATCHED = 0.0002, 0.001, 16
_WATCH, _FIRST_REST = 2.0, 0.5
_WHAT = "the pooled connections of a gateway that we have left"


class _Watched(NamedTuple):
    """We close a busy connection as soon as an answer has as many segments as the last one had."""

    stream: Stream
    asked_at: int | None = None  # its count of segments, when we saw it send
    usual: int = 0

    def after(self, stream: Stream) -> "_Watched":
        if stream.written == self.stream.written:
            return self._replace(stream=stream)
        answer = 0 if self.asked_at is None else stream.data_segments - self.asked_at
        return _Watched(stream, stream.data_segments, answer or self.usual)

    def is_answered(self, stream: Stream) -> bool:
        has_only_heard = stream.written == self.stream.written and stream.received != self.stream.received
        return has_only_heard and 0 < self.usual == stream.data_segments - (self.asked_at or 0)


class Pooled:
    def __init__(self, config: Config) -> None:
        self.due = math.inf
        self._config = config
        # The egress socket dials a node's access address itself, on either lane.
        twins = [twin for network, twin in config.twins if network in config.access_networks]
        self._access = (*config.access_networks, *twins) if config.has_socket else ()
        self._watched: list[_Watched] = []
        self._looked_at = self._watch_ends = -math.inf
        self._rest = _FIRST_REST  # between two watches. An upload would never end them
        self._written: dict[bytes, int] = {}  # by those that waited for a silent gateway at the last look

    def begin(self) -> None:
        """With another lane to thin out."""
        self._rest, self._watch_ends = _FIRST_REST, -math.inf

    def is_at_rest(self, stream: Stream, desired: Desired) -> bool:
        is_answered = not stream.is_asking and stream.sent_ago - stream.received_ago < _PROMPT
        has_spoken = bool(stream.written and stream.received)
        return (
            is_answered
            and has_spoken
            and stream.received_ago >= _AT_REST
            and self._may_be_pooled(stream, desired)
        )

    def thin_out(
        self, streams: Iterable[Stream], desired: Desired, now: float, *, is_silent: bool
    ) -> list[Stream]:
        """Returns those that stay."""
        staying, written, self._written = [], self._written, {}
        with sockets.Sockets() as kernel:
            for listed in streams:
                if not self._may_be_pooled(listed, desired):
                    staying.append(listed)
                # Afresh, so that no request slips in before we close it.
                elif stream := kernel.look_up(listed):
                    # HTTP/2 puts every new request behind the one that waits.
                    is_shared = is_silent and written.get(stream.name, stream.written) != stream.written
                    if is_shared or self.is_at_rest(stream, desired):
                        kernel.reset([stream], _WHAT)
                    else:
                        staying.append(stream)
                        self._written |= (
                            {stream.name: stream.written} if is_silent and stream.is_asking else {}
                        )
        if is_silent:
            return staying
        # The gateway answers us, and has lost the way to these.
        sockets.reset((each for each in staying if each.is_stuck), "the connections that are stuck")
        busy = [each for each in staying if each.sent_ago < _PROMPT and self._may_be_pooled(each, desired)]
        if busy and now > self._watch_ends + self._rest:
            self._rest *= 2
            self._watched = list(map(_Watched, busy[:_MOST_WATCHED]))
            self.due, self._watch_ends = now, now + _WATCH
        return staying

    def watch(self, now: float) -> None:
        is_timely, self._looked_at = now - self._looked_at < _LONGEST_LOOK_PERIOD, now
        watched, self._watched = self._watched, []
        with sockets.Sockets() as kernel:
            for each in watched if now < self._watch_ends else ():
                if not (stream := kernel.look_up(each.stream)):
                    continue
                if is_timely and each.is_answered(stream):
                    kernel.reset([stream], _WHAT)
                    self._rest = _FIRST_REST
                else:
                    self._watched.append(each.after(stream))
        self.due = now + _LOOK_PERIOD if self._watched else math.inf

    def _may_be_pooled(self, stream: Stream, desired: Desired) -> bool:
        """With aggregator routing, webhooks are dialled in their pods, and some take the kubelet's port."""
        far, config = stream.far, self._config
        is_mapped = far in desired.translations or any(far.address in each for each in self._access)
        is_at_a_node = is_mapped and far.port not in config.extra_ports
        return not (is_at_a_node or (far.port == config.default_port and not config.aggregator_routing))
