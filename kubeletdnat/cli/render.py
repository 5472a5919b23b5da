"""`kubeletdnat render`."""

import sys

from chains.addresses import Destination
from chains.iptables.backend import render as render_iptables
from chains.nftables.script import whole_table
from kubeletdnat.cli import documents
from kubeletdnat.cli.terminal import print_json, read_cluster
from kubeletdnat.config import Config
from kubeletdnat.errors import InputError
from kubeletdnat.observe.logs import printable
from kubeletdnat.plan import roles
from kubeletdnat.plan.whole import Plan

_FAMILY = {"iptables": 4, "ip6tables": 6}


def main(config: Config) -> int:
    family = _FAMILY.get(config.format)
    if family and family not in config.families:
        other = "ip6tables" if family == 4 else "iptables"
        raise InputError(
            f"--format {config.format} needs an IPv{family} --node-access-network; try --format {other}"
        )
    snapshot = read_cluster(config)
    plan = Plan(config)
    plan.protect(snapshot.api)
    plan.apply(snapshot.nodes, snapshot.members)
    if config.format == "json":
        print_json(_document(plan))
        return 0
    for name, problems in sorted(plan.problems.items()):
        for problem in problems:
            print(printable(f"{name}: {problem}"), file=sys.stderr)
    frame = roles.frame(config)
    if family:
        sys.stdout.write(render_iptables(frame, plan.translations, family, config.max_chain_rules))
    else:
        sys.stdout.write(whole_table(frame, plan.translations))
    return 0


def _document(plan: Plan) -> dict[str, object]:
    config = plan.config
    return {
        "role": config.role,
        "interface": config.interface,
        "translations": [
            {**documents.translation(key, plan.translations[key]), "node": plan.nodes.holder(key)}
            for key in sorted(plan.translations, key=Destination.sort_key)
        ],
        "routes": [] if config.no_routes else roles.routed_networks(config),
        "peers": [documents.peer(peer) for peer in sorted(plan.peers.values(), key=lambda peer: peer.name)],
        "nodes": [documents.node(plan.outcome(name)) for name in sorted(plan.nodes.names())],
    }
