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
from kubeletdnat.doctor.members import Leases
from kubeletdnat.errors import ApiError, InputError
from kubeletdnat.host.netlink import Netlink
from kubeletdnat.plan.observations import ApiServer, Observations
from kubeletdnat.sync.round import Round, open_round
from kubeletdnat.sync.status import Status
from kubeletdnat.wireguard.announce import Announcer
from kubeletdnat.wireguard.lease import OwnLease

log = logging.getLogger(__name__)


def main(config: Config) -> int:
    if config.nodes_file is None:
        api = Observations().set(ApiServer(connect(config).endpoints()))
        _unless_refused(open_round(config), api).prepare()
    snapshot = _with_own_node(config, read_cluster(config))
    sync = _unless_refused(open_round(config), Observations.of_snapshot(snapshot))
    wrote: list[str] = []
    if config.wireguard:  # only now, so that a refusal changes nothing
        sync = open_round(config, makes_key=True)
        if config.role.relays:  # replicas may use a gateway as soon as it has a Lease
            sync.observe(Observations.of_snapshot(snapshot))
            wrote += _written(sync.run(math.inf))
        snapshot = _announce(config, sync.public_key or "", snapshot)
        sync.observe(Observations.of_snapshot(snapshot))
    backend, why, *_ = sync.status
    log.info("chose a backend", extra={"fields": {"backend": backend, "why": why}})
    if not snapshot.nodes:
        log.warning(
            "there are no Nodes, so every translation goes", extra={"fields": {"source": snapshot.source}}
        )

    status, desired = sync.run_to_the_end(), sync.desired
    wrote = list(dict.fromkeys(wrote + _written(status)))
    if desired.gateways.known:
        _report_gateway(config, sync, snapshot)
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


def _report_gateway(config: Config, sync: Round, snapshot: Snapshot) -> None:
    """A gateway that leaves waits for the replicas whose Leases name it."""
    own, now = Leases.of(snapshot, config, sync.public_key).own, sync.desired.gateways.report
    if own and own.report.gateway != now.gateway:
        report = Report(False, now.gateway, own.report.failovers + now.failovers)
        _renew(config, own.announcement.key, report, snapshot)


def _renew(config: Config, key: str, report: Report, snapshot: Snapshot) -> None:
    client, members = connect(config), [one for each in snapshot.members.values() for one in each.values()]
    announcement = Announcer(config, client, Netlink(), key).announcement()
    if refusal := OwnLease(config, client, key).renew(announcement, report, members):
        log.warning(
            "our Lease cannot be written; the board stands in", extra={"fields": {"error": str(refusal)}}
        )


def _unless_refused(sync: Round, observations: Observations) -> Round:
    sync.observe(observations)
    sync.inspect()
    if conflicts := sync.desired.routing.conflicts:
        raise InputError(f"refused: {next(iter(conflicts.values()))}")
    return sync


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


def _announce(config: Config, key: str, snapshot: Snapshot) -> Snapshot:
    """Returns the cluster with us in it."""
    if config.nodes_file is not None:
        return snapshot
    if config.own_node:
        Announcer(config, connect(config), Netlink(), key).annotate(snapshot.nodes[config.own_node])
    else:
        own = Leases.of(snapshot, config, key).own
        _renew(
            config,
            key,
            Report(False, own.report.gateway, own.report.failovers) if own else Report(),
            snapshot,
        )
    return read_cluster(config)
