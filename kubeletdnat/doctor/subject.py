"""What doctor is asked about, and what the cluster has to say of it."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from chains.addresses import Destination, Network, parse_destination
from chains.ruleset import Remap, remap_address
from kubeletdnat.cluster import services
from kubeletdnat.cluster.services import Reader, Reference, Service
from kubeletdnat.cluster.snapshot import connect
from kubeletdnat.doctor.inspection import Inspection
from kubeletdnat.errors import ApiError, InputError
from kubeletdnat.observe.blockers import Blocker, blockers, writes_of_a_new_gateway
from kubeletdnat.plan.calls import Call
from kubeletdnat.plan.targets import IsRouted, Target, target_at, targets_of

# A node's name, an address and port, a Service, or everything.
Question = str | Destination | Reference | None

PATIENCE = 5.0  # for each answer of the API server, when it is asked only once
_LEAST_TIME = 1.0  # for the Services, if the Nodes have used up --timeout
_ENDPOINTS_OF_ONE, _ENDPOINTS_OF_EACH = 20, 2


class NoApiError(ApiError):
    """There is nobody to ask."""


class Subject(NamedTuple):
    question: Question = None
    node: str | None = None  # by its name, or by its kubelet's address
    services: Sequence[Service] = ()
    targets: Sequence[Target] = ()
    unread: Sequence[ApiError] = ()
    service_networks: Sequence[Network] = ()  # only if some target has no way
    blockers: Sequence[Blocker] | None = None  # only if we use gateways, and could list the webhooks

    @property
    def is_a_target(self) -> bool:
        return isinstance(self.question, Destination | Reference)

    @property
    def calls(self) -> list[Call]:
        return [target.call for target in self.targets if target.call]


def parse(text: str | None) -> Question:
    """No node's name has a slash or a colon."""
    if not text:
        return None
    kind, slash, rest = text.partition("/")
    if slash and kind in ("service", "services", "svc"):
        place, colon, port = rest.partition(":")
        namespace, _, name = place.partition("/")
        reference = Reference(namespace, name, port)
        if not reference.is_valid or (colon and not port):
            raise InputError(f"{text!r} is not of the form service/NAMESPACE/NAME[:PORT]")
        return reference
    destination = parse_destination(text)
    return destination if destination and destination.port else text


def look_up(question: Question, seen: Inspection, is_routed: IsRouted, deadline: float) -> Subject:
    config, asked = seen.config, question if isinstance(question, Reference) else None
    if isinstance(question, str) or (not question and config.role.has_node):
        return Subject(question, question)
    subject = _at_address(question, seen, is_routed) if isinstance(question, Destination) else None
    has_api = config.nodes_file is None or config.kubeconfig or config.master
    if not (seen.knows_nodes and (has_api or asked)):
        why_not = "the Nodes come from a file" if seen.knows_nodes else "needs api"
        return subject or Subject(question, unread=[NoApiError(why_not)])
    left = max(_LEAST_TIME, deadline - time.monotonic())
    with connect(config).session() as session:
        reader = Reader(session, left, left if config.timeout else PATIENCE)
        subject = subject or _behind_services(asked, seen, reader, is_routed)
        if any(target.lacks_a_flag for target in subject.targets):
            return subject._replace(service_networks=reader.service_networks())
    return subject


def _behind_services(
    asked: Reference | None, seen: Inspection, reader: Reader, is_routed: IsRouted
) -> Subject:
    desired, config = seen.desired, seen.config
    if asked:
        found = [service] if (service := reader.service(asked)) else []
    else:
        found = reader.services(use for kind in services.KINDS for use in reader.uses(kind))
    most = _ENDPOINTS_OF_ONE if asked else _ENDPOINTS_OF_EACH
    targets = [target for each in found for target in targets_of(each, desired, config, is_routed, most)]
    subject = Subject(asked, None, found, targets, reader.unread)
    if desired.expects_gateways and any(kind in reader.webhooks for kind in services.ADMISSION):
        writes = writes_of_a_new_gateway(desired, config, reader)
        return subject._replace(blockers=blockers(reader.webhooks, writes, targets, desired, config))
    return subject


def _at_address(asked: Destination, seen: Inspection, is_routed: IsRouted) -> Subject:
    desired, config, (address, port) = seen.desired, seen.config, asked
    # A packet capture shows transit addresses, and twins.
    address = remap_address(address, (Remap(twin, network) for network, twin in config.twins)) or address
    for network, transit in config.remote_networks:
        if address in transit:
            address = Remap(transit, network).apply(address)
            break
    target = target_at(Destination(address, port), desired, config, is_routed)
    kubelets = [
        each for each in seen.nodes_at(address) if port == (each.addressing.port or config.default_port)
    ]
    if not kubelets:
        return Subject(asked, targets=[target])
    holder = desired.holders.get(target.destination)
    planned = next((each for each in kubelets if each.node.name == holder), kubelets[0])
    # The node's own steps explain these better.
    is_covered = not config.role.dials or address in planned.access or (planned.problems and not target.call)
    return Subject(asked, planned.node.name, targets=[] if is_covered else [target])
