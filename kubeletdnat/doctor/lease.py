"""Would the API server take our Lease? A dry run meets every webhook, and stores nothing."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from kubeletdnat.cluster import board, services
from kubeletdnat.cluster.api.failures import OverdueError, one_line
from kubeletdnat.cluster.services import Reader
from kubeletdnat.cluster.snapshot import connect
from kubeletdnat.cluster.webhooks import Labels, Write
from kubeletdnat.config import Config
from kubeletdnat.doctor.evidence import Evidence
from kubeletdnat.doctor.findings import Finding, State, ok, warning
from kubeletdnat.errors import ApiError
from kubeletdnat.wireguard.lease import OwnLease

if TYPE_CHECKING:
    from kubeletdnat.cluster.api.client import Client

# A dead webhook is named only once its timeout is over, and that is 10 s by default.
_LONGEST_WRITE = 12.0
# A webhook's timeout is a second at least. But a busy API server takes that long too.
_SLOW, _SLOW_FOR_NO_KNOWN_REASON = 1.0, 3.0
_PATIENCE = 5.0
_GRANT = "Upgrade the hosted cluster's chart or manifests, which bring the boards and the rights to them."


def check_lease(evidence: Evidence) -> Finding:
    config, client, own = evidence.config, connect(evidence.config), evidence.own_lease
    no_board, began = _why_no_board(config, client), time.monotonic()
    is_on_board = bool(own and own.is_on_board)
    stands_in = "; the board stands in" if is_on_board else ""
    lacks_board = f"; no board can stand in: {no_board}" if no_board else ""
    mend = f"Mend that, or leave the namespace {config.member_namespace} out of the webhook or policy."
    mend += f" {_GRANT}" if no_board else ""
    try:
        OwnLease(config, client, evidence.public_key or "").rehearse(_LONGEST_WRITE)
    except OverdueError:
        pass  # and so it is slow
    except ApiError as error:
        state = State.WARNING if own and (is_on_board or not no_board) else State.BROKEN
        return Finding(state, f"our Lease is refused{stands_in}: {error}{lacks_board}", mend)
    if (seconds := time.monotonic() - began) >= _SLOW:
        judges = _judges(config, client, "UPDATE" if own and own.version else "CREATE")
        if judges or is_on_board or seconds >= _SLOW_FOR_NO_KNOWN_REASON:
            cause = f"it is judged by {', '.join(judges[:3])}" if judges else "a webhook may be timing out"
            detail = f"a write of our Lease takes {seconds:.0f} s or more{stands_in}; {cause}{lacks_board}"
            return warning(detail, mend)
    if no_board:
        return warning(f"a webhook on Leases could lock the tunnel out, since {no_board}", _GRANT)
    return ok("it can be written, and a board could stand in")


def _why_no_board(config: Config, client: Client) -> str:
    try:
        for label in config.watched_leases:
            request = board.resource(config.member_namespace, label).request({})
            client.call(request.method, request.path, query=request.query, timeout=_PATIENCE)
        board.rehearse(client, config.own_lease or "")
    except ApiError as error:
        return "we lack the rights to the boards" if error.status == 403 else f"we {error}"
    return ""


def _judges(config: Config, client: Client, operation: str) -> list[str]:
    """The webhooks that are asked about our Lease, as far as we may list them."""
    with client.session() as session:
        reader = Reader(session, _PATIENCE, _PATIENCE)
        for kind in services.ADMISSION:
            reader.uses(kind)
        namespace = reader.namespace_labels(config.member_namespace)
    labels = Labels({config.own_lease or "": "true"})
    write = Write(operation, "coordination.k8s.io", "leases", namespace, labels)
    return [
        f"the {kind.noun} {one_line(webhook.name)}"
        for kind, webhooks in reader.webhooks.items()
        for webhook in webhooks
        if webhook.judges(write)
    ]
