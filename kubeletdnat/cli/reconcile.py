"""`kubeletdnat reconcile`."""

import logging
import math
import time

from chains.errors import KernelError
from kubeletdnat.cli.terminal import read_cluster
from kubeletdnat.cluster.member import Report
from kubeletdnat.cluster.snapshot import Snapshot, connect
from kubeletdnat.config import Config
from kubeletdnat.doctor.findings import count
from kubeletdnat.errors import ApiError, InputError
from kubeletdnat.plan.observations import ApiServer, Observations
from kubeletdnat.sync.kernel import Kernel
from kubeletdnat.sync.once import run_to_the_end
from kubeletdnat.sync.round import Round
from kubeletdnat.sync.status import Status
from kubeletdnat.wireguard.announce import Announcer

log = logging.getLogger(__name__)


def main(config: Config) -> int:
    sync = None
    if config.nodes_file is None:
        api = Observations().set(ApiServer(connect(config).endpoints()))
        sync = Round(config, Kernel(config))
        _observe_or_refuse(sync, api)
        sync.prepare()
    snapshot = _with_own_node(config, read_cluster(config))
    sync = sync or Round(config, Kernel(config))  # after the file, which may be bad input
    _observe_or_refuse(sync, Observations.of_snapshot(snapshot))
    if config.wireguard:  # only now, so that a refusal changes nothing
        sync = Round(config, Kernel(config, makes_key=True))
    wrote, announcer = [], None
    if sync.public_key and config.nodes_file is None:
        if config.role.relays:  # replicas may use a gateway as soon as it has a Lease
            sync.observe(Observations.of_snapshot(snapshot))
            wrote = _written(sync.run(math.inf))
        announcer = Announcer(config, connect(config), sync.public_key)
        if config.own_node:
            announcer.annotate(snapshot.nodes[config.own_node])
        else:
            announcer.renew(_last_report(config, sync, snapshot), snapshot.all_members)
        snapshot = read_cluster(config)  # with us in it
    if config.wireguard:
        sync.observe(Observations.of_snapshot(snapshot))
    backend, why, *_ = sync.status
    log.info("chose a backend", extra={"fields": {"backend": backend, "why": why}})
    if not snapshot.nodes:
        log.warning(
            "there are no Nodes, so every translation goes", extra={"fields": {"source": snapshot.source}}
        )

    status, desired = run_to_the_end(sync), sync.desired
    wrote = list(dict.fromkeys(wrote + _written(status)))
    before, now = _last_report(config, sync, snapshot), desired.gateways.choice.report
    # A gateway that leaves waits for the replicas whose Leases name it.
    if announcer and desired.gateways.known and now.gateway != before.gateway:
        announcer.renew(Report(False, now.gateway, before.failovers + now.failovers), snapshot.all_members)
    troubled = sum(desired.first_problems.values())
    state = f"{count(status.rules, 'rule')} for {count(len(desired.nodes), 'node')}"
    state += f", {troubled} with a problem" if troubled else ""
    print(f"{state}, on {backend}: {'updated ' + ', '.join(wrote) if wrote else 'nothing to change'}")
    return 0


def _written(status: Status) -> list[str]:
    """The steps that wrote. Raises if one failed."""
    if faults := [*status.failures.values(), *status.refusals]:
        raise KernelError("; ".join(dict.fromkeys(faults)))
    return [step for step, outcome in status.outcomes.items() if outcome.wrote]


def _last_report(config: Config, sync: Round, snapshot: Snapshot) -> Report:
    """The gateway that our Lease names, and its count of failovers, outlast a run."""
    own = snapshot.lease(config.own_lease, sync.public_key)
    return Report(False, own.report.gateway, own.report.failovers) if own else Report()


def _observe_or_refuse(sync: Round, observations: Observations) -> None:
    sync.observe(observations)
    sync.read_network()
    for conflict in sync.desired.routing.conflicts.values():
        raise InputError(f"refused: {conflict}")


def _with_own_node(config: Config, snapshot: Snapshot) -> Snapshot:
    if config.wireguard and config.nodes_file is not None and config.own_node not in snapshot.nodes:
        raise InputError("--wireguard with --nodes needs --role node, and our own Node in the file")
    deadline = time.monotonic() + config.timeout
    while (name := config.own_node) and name not in snapshot.nodes:
        if time.monotonic() > deadline:
            raise ApiError(
                f"gave up after {config.timeout:g}s: there is no Node named {name}; check --node-name"
            )
        time.sleep(1)
        snapshot = read_cluster(config)
    return snapshot
