"""Webhooks that are reached by the gateways, and without whose consent no new gateway can start."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple
from urllib.parse import urlsplit

from chains.addresses import Destination, parse_address
from kubeletdnat.cluster.api.failures import one_line
from kubeletdnat.cluster.services import Kind, Reader, Reference, reference_to
from kubeletdnat.cluster.webhooks import Match, Webhook, Write
from kubeletdnat.config import Config
from kubeletdnat.plan.calls import call_to
from kubeletdnat.plan.desired import Desired
from kubeletdnat.plan.targets import Target

Webhooks = Mapping[Kind, list[Webhook]]


class Blocker(NamedTuple):
    webhook: str
    resource: str
    match: Match
    namespace: str

    def __str__(self) -> str:
        judges = "judges" if self.match == Match.CERTAIN else "may judge"
        return (
            f"the webhook {self.webhook} fails closed, is reached by the gateways, and {judges} "
            f"{self.resource} in {self.namespace}: once all gateways are lost, no new one can start"
        )

    @property
    def remedy(self) -> str:
        return (
            "Add `{key: kubernetes.io/metadata.name, operator: NotIn, values: "
            f"[{self.namespace}]}}` to the matchExpressions of its namespaceSelector."
        )


def writes_of_a_new_gateway(desired: Desired, config: Config, reader: Reader) -> tuple[Write, ...]:
    """By its ReplicaSet's controller, the scheduler and the kubelet. It is labelled as the others are."""
    name, gateways = config.member_namespace, desired.gateways.known
    namespace = reader.namespace_labels(name)
    pod = reader.pod_labels(name, gateways[0].holder if gateways else "")
    return (
        Write("CREATE", "", "pods", namespace, pod),
        Write("CREATE", "", "pods/binding", namespace),
        Write("CREATE", "", "serviceaccounts/token", namespace),
    )


def blockers(
    webhooks: Webhooks, writes: Sequence[Write], targets: Iterable[Target], desired: Desired, config: Config
) -> list[Blocker]:
    """The certain ones first. `targets` are those of the webhooks' Services."""
    carried = {each.service.reference for each in targets if each.service and each.is_needed and each.call}
    found = []
    for webhook in chain(*webhooks.values()):
        if webhook.failure_policy == "Fail" and _is_carried(webhook, carried, desired, config):
            write = max(writes, key=webhook.judges)
            if match := webhook.judges(write):
                found.append(Blocker(one_line(webhook.name), write.resource, match, config.member_namespace))
    return sorted(dict.fromkeys(found), key=lambda blocker: -blocker.match)


def _is_carried(webhook: Webhook, services: set[Reference], desired: Desired, config: Config) -> bool:
    if to := webhook.client_config.service:
        return reference_to(to) in services
    if config.has_socket:  # the API server dials a URL by itself
        return False
    try:
        url = urlsplit(webhook.client_config.url)
        address, port = parse_address(url.hostname or ""), url.port or 443
    except ValueError:
        return False
    return address is not None and bool(call_to(Destination(address, port), desired, config))
