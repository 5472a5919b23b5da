"""Why no gateway reaches a replica that needs one."""

from collections.abc import Collection
from enum import Enum, auto
from typing import NamedTuple

from kubeletdnat.cluster.member import Member
from kubeletdnat.config import Config
from kubeletdnat.plan.gateways import Gateways

NO_AFFINITY = (
    "turn off client-address affinity (sessionAffinity: None), and set publishNotReadyAddresses; "
    "or if the endpoint is a router, run doctor there"
)


class Cause(Enum):
    NO_GATEWAY = auto()
    NO_LEASE = auto()
    NO_ENDPOINT = auto()
    PASSED_OVER = auto()
    NO_UDP = auto()


class Unreached(NamedTuple):
    cause: Cause
    detail: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.detail}; {self.remedy}"


def without_gateways(config: Config) -> Unreached:
    namespace = config.member_namespace
    return Unreached(
        Cause.NO_GATEWAY,
        f"no gateway has a Lease in the namespace {namespace}",
        f"see whether their pods run, with `kubectl -n {namespace} get pods,events`, or start one with "
        "--role gateway --wireguard",
    )


def despite_gateways(
    config: Config, gateways: Gateways, own: Member | None, others: Collection[Member]
) -> Unreached | None:
    """The likely cause, if all of them are silent."""
    if any(gateway.key not in gateways.choice.health.silent for gateway in gateways.known):
        return None
    if not own:
        detail = "this replica has no Lease, so no gateway knows of it"
        return Unreached(
            Cause.NO_LEASE, detail, "`kubeletdnat doctor` says whether it is refused, and by whom"
        )
    if not (endpoint := own.announcement.endpoint[:60]):
        detail = "this replica announces no endpoint, so no gateway can call it"
        return Unreached(Cause.NO_ENDPOINT, detail, "give it --endpoint")
    # A Lease goes on naming a gateway that has died, so it tells only while we have never been found.
    is_passed_over = any(other.announcement.endpoint == endpoint and other.report.gateway for other in others)
    if is_passed_over and not gateways.choice.has_answered:
        detail = f"gateways have found other replicas behind {endpoint}, so its balancer passes this one over"
        return Unreached(Cause.PASSED_OVER, detail, NO_AFFINITY)
    return Unreached(
        Cause.NO_UDP,
        f"the gateways are down, or UDP from them to {endpoint} does not reach port {config.listen_port} "
        "of this pod",
        "check the gateways' pods and nodes, the endpoint's Service, firewalls and network policies",
    )
