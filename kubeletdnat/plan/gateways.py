"""Which gateway a replica uses."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from chains.addresses import Address, Network
from kubeletdnat.cluster.member import Report
from kubeletdnat.config import Config
from kubeletdnat.plan.disagreement import Disagreement

# Each is checked several times a second, whatever its Lease says.
MOST_GATEWAYS = 32


class Health(NamedTuple):
    """An observation, by public key. A gateway that has only just been announced is in neither set."""

    answering: frozenset[str] = frozenset()
    silent: frozenset[str] = frozenset()


class InUse(NamedTuple):
    """An observation: the gateway that an earlier process left in use."""

    key: str | None
    has_answered: bool = True


class Written(NamedTuple):
    """An observation: the gateway that we have put in use."""

    key: str | None


class GatewayPeer(NamedTuple):
    name: str
    holder: str
    key: str
    address: Address  # in the tunnel, where its kernel answers our checks
    is_leaving: bool
    disagreement: Disagreement | None = None

    @property
    def differences(self) -> str:
        """Between its settings and ours."""
        return "; ".join(self.disagreement.differences) if self.disagreement else ""


class Gateways(NamedTuple):
    """A replica's view."""

    known: tuple[GatewayPeer, ...] = ()
    health: Health = Health()
    in_use: str | None = None
    written: str | None = None  # the one that the kernel has in use, as far as the plan has been told
    has_answered: bool = False  # the one in use, at some time since it was chosen
    is_handover: bool = False  # the one before it still worked when it was given up
    failovers: int = 0

    @property
    def report(self) -> Report:
        return Report(False, (self.has_answered and self.in_use) or "", self.failovers)

    def state(self, gateway: GatewayPeer) -> str:
        if gateway.key not in self.health.answering:
            return "silent"
        return "leaving" if gateway.is_leaving else "answering"


def carried(config: Config) -> frozenset[Network]:
    """What the gateway in use gets. It follows from our flags alone, so no Lease can add to it."""
    return frozenset(config.access_networks + config.transit_networks + config.routes + config.cluster_cidrs)


def choose(before: Gateways, known: Sequence[GatewayPeer], health: Health, own_key: str) -> Gateways:
    """Every move resets streams, so the one in use stays unless another that answers is plainly better."""

    def merit(gateway: GatewayPeer) -> tuple[bool, bool, bool, bytes]:
        # The hash spreads replicas over the gateways.
        spread = hashlib.sha256(f"{own_key}{gateway.key}".encode()).digest()
        return gateway.key in health.answering, not gateway.is_leaving, not gateway.disagreement, spread

    current = next((gateway for gateway in known if gateway.key == before.in_use), None)
    best = max(known, key=merit, default=None)
    is_lost = not current or current.key in health.silent
    is_better = current and best and merit(best)[0] and (is_lost or merit(best)[1:3] > merit(current)[1:3])
    # Even a silent one is better than none, for then a connect waits and does not fail.
    chosen = best if is_better or not current else current
    key = chosen.key if chosen else None
    after = before._replace(known=tuple(known), health=health, in_use=key)
    if key == before.in_use:
        return after._replace(has_answered=before.has_answered or key in health.answering)
    was_leaving = any(each.is_leaving for each in (*before.known, *known) if each.key == before.in_use)
    return after._replace(
        has_answered=key in health.answering,
        is_handover=not is_lost,
        failovers=before.failovers + bool(key and is_lost and before.has_answered and not was_leaving),
    )
