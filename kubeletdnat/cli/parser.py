"""The command line's grammar and help text."""

import argparse
from typing import NamedTuple, NoReturn

from kubeletdnat import __version__
from kubeletdnat.config import sources
from kubeletdnat.errors import InputError

_NETWORK = "--node-access-network 10.254.0.0/16"
_TARGETS = "NODE | ADDRESS:PORT | service/NAMESPACE/NAME[:PORT]"
# Each command's summary, and its examples.
COMMANDS = {
    "run": (
        "the sidecar: watch Nodes and keep the kernel right",
        f"kubeletdnat run {_NETWORK} --kubeconfig /etc/kubernetes/kubeconfig",
        f"kubeletdnat run {_NETWORK} --role gateway",
        f"kubeletdnat run {_NETWORK} --wireguard --endpoint 203.0.113.7:7838 --remote-network 10.96.0.0/12",
        f"kubeletdnat run {_NETWORK} --role gateway --wireguard --remote-network 10.96.0.0/12",
        f"kubeletdnat run {_NETWORK} --role node --wireguard --cluster-cidr 10.244.0.0/16",
    ),
    "router": (
        "serve all the control planes of a seed from one UDP port",
        "kubeletdnat router",
        "kubeletdnat router --kubeconfig seed.kubeconfig --listen-port 51820",
    ),
    "fleet": (
        "list the control planes of a seed, with the broken ones on top",
        "kubeletdnat fleet --context seed",
        "kubeletdnat fleet --kubeconfig seed.kubeconfig -o json",
    ),
    "reconcile": (
        "program the kernel once, then exit",
        f"kubeletdnat reconcile {_NETWORK} --timeout 1m",
        f"kubeletdnat reconcile {_NETWORK} --nodes nodes.json",
    ),
    "prepare": (
        "as an init container: keep remote networks out of the seed until the sidecar runs",
        f"kubeletdnat prepare {_NETWORK} --remote-network 10.244.0.0/16,10.96.0.0/12",
    ),
    "plan": (
        "show what a round would change, and change nothing",
        f"kubeletdnat plan {_NETWORK}",
        f"kubeletdnat plan {_NETWORK} --exit-code -o json",
    ),
    "render": (
        "print the whole desired state; needs no root and no kernel",
        f"kubectl get nodes -o json | kubeletdnat render {_NETWORK} --nodes -",
        f"kubeletdnat render {_NETWORK} --format nft",
    ),
    "status": (
        "list the nodes, whether they are programmed, and any peers and gateways",
        "kubectl exec POD -c kubeletdnat -- kubeletdnat status",
        f"kubeletdnat status {_NETWORK} -o json",
    ),
    "doctor": (
        "check each step of the path, and name the first that is broken",
        "kubectl exec POD -c kubeletdnat -- kubeletdnat doctor worker-1",
        "kubectl exec POD -c kubeletdnat -- kubeletdnat doctor 10.100.0.20:443",
        "kubectl exec POD -c kubeletdnat -- kubeletdnat doctor service/kube-system/metrics-server:https",
        f"kubeletdnat doctor {_NETWORK} --role gateway",
    ),
    "cleanup": (
        "remove all that is ours, from every backend",
        "kubeletdnat cleanup",
        "kubeletdnat cleanup --chain-name my-chain --vpn-interface tun1",
        "kubeletdnat cleanup --role node --purge",
    ),
}
_FOOTNOTE = """\
Every flag can also come from KUBELETDNAT_<FLAG>, such as KUBELETDNAT_NODE_ACCESS_NETWORK.
Exit status: 0 done, 1 failed while running, 2 bad flags or input."""


class Invocation(NamedTuple):
    command: str
    given: sources.Given
    target: str | None = None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see {self.prog} --help")


def _epilog(examples: list[str]) -> str:
    return "\n  ".join(["examples:", *examples]) + "\n\n" + _FOOTNOTE


def parse(arguments: list[str]) -> Invocation:
    parser = _Parser(
        prog="kubeletdnat",
        description="Lets a hosted Kubernetes control plane reach kubelets in a private network.",
        epilog=_epilog([COMMANDS[name][1] for name in ("run", "render", "doctor")]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"kubeletdnat {__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for name, (summary, *examples) in COMMANDS.items():
        command = commands.add_parser(
            name,
            prog=f"kubeletdnat {name}",
            usage="%(prog)s [flags]" + (f" [{_TARGETS}]" if name == "doctor" else ""),
            help=summary,
            description=summary[0].upper() + summary[1:] + ".",
            epilog=_epilog(examples),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        if name == "doctor":
            text = f"{_TARGETS}; default: all nodes, webhooks and aggregated APIs"
            command.add_argument("target", nargs="?", metavar="TARGET", help=text)
        if name in arguments:  # only the one that runs needs its flags
            sources.add_flags(command, name)
    arguments, switches = sources.split_switches(arguments)
    parsed = vars(parser.parse_args(arguments))
    given = {name: texts for name, texts in parsed.items() if name in sources.FLAGS and texts}
    if parsed["command"] == "router":
        return Invocation("run", given | switches | {"role": ["router"]})
    return Invocation(parsed["command"], given | switches, parsed.get("target"))
