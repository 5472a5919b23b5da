"""Could a webhook keep the gateways from coming back?"""

from kubeletdnat.doctor.evidence import Evidence
from kubeletdnat.doctor.findings import Finding, first_of, ok, warning
from kubeletdnat.observe.blockers import blockers


def check_webhooks(evidence: Evidence) -> Finding:
    subject = evidence.subject
    if found := blockers(
        subject.webhooks, subject.gateway_writes, subject.targets, evidence.desired, evidence.config
    ):
        return warning(first_of(list(map(str, found))), found[0].remedy)
    return ok(f"none{' that could be read' if subject.unread else ''} can keep a new gateway from starting")
