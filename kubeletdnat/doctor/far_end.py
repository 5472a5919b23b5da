"""What a gateway knows of a fault, learned without `kubectl exec`, which needs the path that is broken."""

import msgspec

from kubeletdnat.cluster.api.failures import UNDECODABLE, one_line
from kubeletdnat.doctor.evidence import Evidence
from kubeletdnat.doctor.members import named
from kubeletdnat.observe import consultation
from kubeletdnat.plan.gateways import GatewayPeer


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
    gateways = evidence.status.gateways
    if not evidence.config.wireguard:
        return f"Run {by_hand(target, 'on the gateway')}."
    if not (gateway := next((each for each in gateways.known if each.key == gateways.in_use), None)):
        return "No gateway is in use: see the step `gateways`."
    name = named(gateway.name, gateway.holder)
    if gateway.key not in gateways.health.answering:
        return f"{name} is silent: see the step `gateways`."
    try:
        answer = consultation.ask(evidence.config.interface, gateway.address, str(target))
        steps = msgspec.json.decode(answer, type=_Diagnosis).steps
    except (OSError, *UNDECODABLE):
        lease = evidence.leases.gateways.get(gateway.key)
        why = "runs version 0.1, which gives" if lease and not lease.settings else "gave"
        return f"{name} {why} no diagnosis. {announced(evidence, gateway)}Run {by_hand(target, 'in it')}."
    if found := next((each for each in steps if each.state == "broken"), None):
        step, detail, remedy = map(one_line, (found.step, found.detail, found.remedy or ""))
        return f'{name} says that it is broken at {step}: "{detail}". Its remedy: "{remedy}"'
    warnings = [each.detail for each in steps if each.state == "warning"]
    warns = f' It warns: "{one_line(warnings[0])}".' if warnings else ""
    return (
        f"{name} finds nothing broken on its own way there.{warns} Check that both ends have the same flags."
    )


def announced(evidence: Evidence, gateway: GatewayPeer) -> str:
    """What it last told the API server, as sentences that each end in a space."""
    lease, own = evidence.leases.gateways.get(gateway.key), evidence.leases.own
    if not (lease and lease.settings):  # version 0.1 tells neither
        return ""
    report = lease.report
    if own and own.announcement.key in report.hears:
        hears = "this replica"
    else:
        hears = "only other replicas" if report.hears else "no replica"
    trouble = evidence.leases.trouble_of(gateway)
    trouble = f', and that it has trouble: "{trouble}"' if trouble else ""
    return f"{named(gateway.name, gateway.holder)} last announced that it hears {hears}{trouble}. "
