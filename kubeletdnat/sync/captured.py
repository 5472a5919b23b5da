"""The pod's open connections that our routes or remote networks lead, or will lead, into the tunnel."""

import logging
import time
from contextlib import closing
from itertools import islice

from chains.addresses import Destination
from chains.conntrack import Conntrack
from kubeletdnat.host import sockets
from kubeletdnat.host.sockets import Stream
from kubeletdnat.plan.desired import Desired
from kubeletdnat.plan.network import LocalNetwork
from kubeletdnat.sync.outcomes import Outcome, Scope

_MOST_NAMED = 100
# The kernel forgets what it masqueraded as an interface a little after it says that the interface is down.
_SECOND_LOOK = 0.5

log = logging.getLogger(__name__)


def warn_of_routes(desired: Desired, network: LocalNetwork) -> None:
    """These are cut at once."""
    guarded = {route.network for route in desired.routing.routes if route.link is None}
    found = (
        f"{near} to {far}"
        for near, far, *_ in (sockets.streams() if network.addresses else ())
        if near.address in network.addresses and far not in desired.translations
        if any(far.address in each for each in guarded)
    )
    if connections := list(islice(found, _MOST_NAMED)):
        log.warning("a route captures open connections", extra={"fields": {"connections": connections}})


def by_remote_networks(desired: Desired) -> list[Destination]:
    return _destinations(_unmapped(desired))


def reset_unmapped(desired: Desired, scope: Scope) -> Outcome:
    """The rules reset such a stream when it next sends, but one that only waits would hang."""
    if streams := _unmapped(desired):
        fields = {
            "destinations": list(map(str, _destinations(streams))),
            "next": "they are dialled again in the hosted cluster, which is right for its Services and pods; "
            "only what the seed itself serves, such as a database, should be kept local",
        }
        log.warning("a remote network captures open connections", extra={"fields": fields})
        sockets.reset(streams, "the connections that were not mapped")
    return Outcome(poll_at=time.monotonic() + _SECOND_LOOK) if scope == Scope.PATH else Outcome()


def _unmapped(desired: Desired) -> list[Stream]:
    """To a remote network: dialled before our rules, or forgotten by conntrack since."""
    frame = desired.frame
    if not frame.remaps_outbound:
        return []
    remote = (
        one for one in sockets.dialled() if one.far not in desired.translations and frame.remap(one.far)
    )
    with closing(Conntrack()) as conntrack:
        return [stream for stream in remote if not _is_translated(stream, conntrack)]


def _is_translated(stream: Stream, conntrack: Conntrack) -> bool:
    """Conntrack takes a stream for the seed's own if the first packet that it sees comes from there."""
    entry = conntrack.look_up(stream.near, stream.far)
    return entry is not None and entry.dialled == stream.far != entry.sent_to


def _destinations(streams: list[Stream]) -> list[Destination]:
    return sorted({stream.far for stream in streams}, key=Destination.sort_key)[:_MOST_NAMED]
