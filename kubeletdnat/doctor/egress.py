"""Does the egress socket answer, and does the API server use it?"""

from contextlib import suppress

from chains.addresses import Destination
from kubeletdnat.cluster.snapshot import connect
from kubeletdnat.doctor.evidence import Evidence
from kubeletdnat.doctor.findings import Finding, broken, count, ok, sample, skipped, warning
from kubeletdnat.egress import protocol
from kubeletdnat.egress.keeper import selector_path
from kubeletdnat.errors import ApiError
from kubeletdnat.observe.dial import TIMEOUT
from kubeletdnat.plan.ways import find

_MOST_NAMES = 3
# Nothing listens there, so the API server has no connection that it could reuse.
_UNUSED_PORT = 1


def why_refused(evidence: Evidence, destination: Destination) -> str:
    return find(
        evidence.desired.ways, evidence.desired.outlook, str(destination.address), destination.port
    ).why_not


def check_socket(evidence: Evidence) -> Finding:
    path = evidence.config.egress_socket or ""
    try:
        tally = protocol.read_tally(path, TIMEOUT)
    except OSError as error:
        remedy = "Run doctor in the sidecar's container. Check that the sidecar runs, and read its log."
        return broken(f"{path} does not answer: {error.strerror or error}", remedy)
    if not tally:
        return broken(f"{path} has too many callers", "Find what holds them, with `ss --unix --processes`.")
    # The step `connect` goes by addresses, and these have none.
    for planned in sample([each for each in evidence.expected_up if each.goes_by_name], _MOST_NAMES):
        name = next(iter(planned.node.names), planned.node.name)
        if why_not := _why_unreached(path, f"{name}:{planned.addressing.port}"):
            remedy = "Give its kubelet a --node-ip, or its name an address in the hosted cluster's DNS."
            return broken(f"{planned.node.name} is not reached by its name: {why_not}", remedy)
    return ok(f"{path} answers, with {count(tally['streams'], 'open connection')}")


def check_selector(evidence: Evidence) -> Finding:
    path = evidence.config.egress_socket or ""
    if (before := _calls(path)) is None:
        return skipped("needs socket")
    why_not = _make_it_dial(evidence)
    calls = _calls(path) or 0
    if calls > before or (calls and why_not):
        return ok(f"the API server has called the socket {count(calls, 'time')}")
    remedy = (
        f"Give it --egress-selector-config-file={selector_path(path)} in place of any other, and mount that "
        "folder in its container. If doctor asks another replica's API server, give it --master."
    )
    if why_not:
        return warning(f"the API server has never called the socket, and {why_not}", remedy)
    return broken(
        "the API server does not use the socket: Konnectivity carries its calls, or they enter the seed",
        remedy,
    )


def _calls(path: str) -> int | None:
    with suppress(OSError):
        if tally := protocol.read_tally(path, TIMEOUT):
            return tally["calls"]
    return None


def _make_it_dial(evidence: Evidence) -> str:
    """Returns why we cannot. The answer does not matter."""
    node = next((each for each in evidence.all_nodes if each.addressing.addresses), None)
    if not node or evidence.config.nodes_file is not None:
        return "there is no Node to try it with"
    path = f"/api/v1/nodes/{node.node.name}:{_UNUSED_PORT}/proxy/"
    try:
        connect(evidence.config).call("GET", path, timeout=TIMEOUT)
    except ApiError as error:
        if error.status in (400, 401, 403, 404):
            return f"doctor cannot try it: {error}"
    return ""


def _why_unreached(path: str, target: str) -> str:
    try:
        with protocol.ask(path, target, 2 * TIMEOUT) as connection:
            result, reason = protocol.read_answer(connection)
    except OSError as error:
        return str(error.strerror or error)
    return "" if result == protocol.Result.CONNECTED else reason
