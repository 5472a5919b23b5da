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
from kubeletdnat.plan import routes
from kubeletdnat.plan.desired import Desired
from kubeletdnat.plan.observations import Observations
from kubeletdnat.plan.planner import Planner
from kubeletdnat.wireguard.steering import first_choice

_FAMILY = {"iptables": 4, "ip6tables": 6}


def main(config: Config) -> int:
    family = _FAMILY.get(config.format)
    if family and family not in config.families:
        other = "ip6tables" if family == 4 else "iptables"
        raise InputError(
            f"--format {config.format} needs an IPv{family} --node-access-network; try --format {other}"
        )
    planner = Planner(config)
    desired = planner.update(Observations.of_snapshot(read_cluster(config)))
    if desired.gateways.known:
        desired = planner.update(Observations().set(first_choice("", desired.gateways.known)))
    if config.format == "json":
        print_json(_document(desired, config))
        return 0
    for name, problems in sorted(desired.problems.items()):
        for problem in problems:
            print(printable(f"{name}: {problem}"), file=sys.stderr)
    frame, translations, nodes = desired.frame, desired.translations, desired.node_addresses
    if family:
        sys.stdout.write(render_iptables(frame, translations, family, config.max_chain_rules, nodes))
    else:
        sys.stdout.write(whole_table(frame, translations, nodes))
    return 0


def _document(desired: Desired, config: Config) -> dict[str, object]:
    _, networks, _, _, twins = routes.question(config)
    refused = [
        {**documents.destination(key), "node": desired.holders.get(key)}
        for key in sorted(desired.refused, key=Destination.sort_key)
    ]
    return {
        "role": config.role,
        "interface": config.interface,
        "translations": [
            {**documents.destination(key), "to": desired.translations[key], "node": desired.holders.get(key)}
            for key in sorted(desired.translations.keys() - desired.refused, key=Destination.sort_key)
        ],
        **({"refused": refused} if refused else {}),
        "routes": networks
        + (config.tunnel_networks if networks and desired.has_gateway and config.role.dials else ())
        + twins,
        **documents.remote_networks(desired, config),
        "peers": [
            documents.peer(peer) for peer in sorted(desired.peers.values(), key=lambda peer: peer.name)
        ],
        "nodes": [documents.node(desired.nodes[name]) for name in sorted(desired.nodes)],
    }
