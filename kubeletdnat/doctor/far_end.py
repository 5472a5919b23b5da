"""What a gateway knows of a fault, learned without `kubectl exec`, which needs the path that is broken."""

import msgspec

from kubeletdnat.cluster.api.failures import UNDECODABLE, one_line
from kubeletdnat.doctor.evidence import Evidence
from kubeletdnat.doctor.findings import State
from kubeletdnat.doctor.members import SeenGateway
from kubeletdnat.wireguard import consultation


class _Step(msgspec.Struct):
    step: str
    state: str
    detail: str
    remedy: str | None


class _Diagnosis(msgspec.Struct):
    steps: list[_Step]


def by_hand(target: object, where: str) -> str:
    return (
        f"`kubeletdnat doctor {target}` {where}, by `crictl exec` on its node, "
        "since `kubectl exec` needs this very path"
    )


def account(evidence: Evidence, target: object) -> str:
    """Of the gateway in use, about a target that we cannot reach."""
    if not evidence.config.wireguard:
        return f"Run {by_hand(target, 'on the gateway')}."
    if not (gateway := evidence.gateway_in_use):
        return "No gateway is in use: see the step `gateways`."
    if not gateway.is_answering:
        return f"{gateway} is silent: see the step `gateways`."
    try:
        answer = consultation.ask(evidence.config.interface, gateway.peer.address, str(target))
        steps = msgspec.json.decode(answer, type=_Diagnosis).steps
    except (OSError, *UNDECODABLE):
        why = "gave" if gateway.lease.settings else "runs version 0.1, which gives"
        return f"{gateway} {why} no diagnosis. {announced(evidence, gateway)}Run {by_hand(target, 'in it')}."
    if found := next((each for each in steps if each.state == State.BROKEN), None):
        step, detail, remedy = map(one_line, (found.step, found.detail, found.remedy or ""))
        return f'{gateway} says that it is broken at {step}: "{detail}". Its remedy: "{remedy}"'
    warning = next((each for each in steps if each.state == State.WARNING), None)
    warns = f' It warns: "{one_line(warning.detail)}".' if warning else ""
    fine = f"{gateway} finds nothing broken on its own way there."
    return f"{fine}{warns} Check that both ends have the same flags."


def announced(evidence: Evidence, gateway: SeenGateway) -> str:
    """What it last told the API server, as sentences that each end in a space."""
    if not gateway.lease.settings:  # version 0.1 tells neither
        return ""
    report, own = gateway.lease.report, evidence.own_lease
    if own and own.announcement.key in report.hears:
        hears = "this replica"
    else:
        hears = "only other replicas" if report.hears else "no replica"
    trouble = f', and that it has trouble: "{gateway.trouble}"' if gateway.trouble else ""
    return f"{gateway} last announced that it hears {hears}{trouble}. "
