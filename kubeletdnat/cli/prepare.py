"""`kubeletdnat prepare`. The API server waits for it, so only a failed write may fail it."""

import logging

from chains.addresses import Destination
from kubeletdnat.cluster.snapshot import connect
from kubeletdnat.config import Config
from kubeletdnat.doctor.findings import count
from kubeletdnat.errors import ApiError, InputError
from kubeletdnat.plan.observations import ApiServer, Observations
from kubeletdnat.sync.kernel import Kernel
from kubeletdnat.sync.round import Round

log = logging.getLogger(__name__)


def main(config: Config) -> int:
    networks = len(config.remote_networks + config.routes)
    if not (networks and config.role.dials) or config.has_socket:
        print("nothing to prepare: that is for a control plane's rules for a --remote-network or a --route")
        return 0
    sync = Round(config, Kernel(config))
    sync.observe(Observations().set(ApiServer(_api_server(config))))
    sync.prepare(with_routes=True)
    # The sidecar goes on after a refusal too.
    for refusal in sync.desired.routing.refusals:
        log.error("route refused", extra={"fields": {"conflict": refusal}})
    print(f"prepared {count(networks, 'network')}, on {sync.status.backend}")
    return 0


def _api_server(config: Config) -> frozenset[Destination]:
    """A kubeconfig may come only once the API server runs. The sidecar then keeps that address local."""
    try:
        return connect(config).endpoints()
    except (ApiError, InputError) as error:
        log.warning("going on without the API server's address", extra={"fields": {"error": str(error)}})
        return frozenset()
