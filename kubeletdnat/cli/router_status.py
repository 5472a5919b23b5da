"""`kubeletdnat status` on a router."""

from chains.errors import KernelError
from kubeletdnat.cli.terminal import Cell, print_json, print_lines, table
from kubeletdnat.config import Config
from kubeletdnat.doctor.findings import count
from kubeletdnat.doctor.router import RouterInspection, read_pods
from kubeletdnat.plan.seed import Sidecar


def main(config: Config) -> int:
    seen = RouterInspection(config, read_pods(config))
    for failure in seen.unreadable.values():
        raise KernelError(failure)
    if config.output == "json":
        pods = [_document(seen, each) for each in seen.sidecars]
        print_json({"role": config.role, "backend": "nftables", "pods": pods})
        return 0
    lines = table("POD ADDRESSES STATE FLOWS UNANSWERED WHY", (_cells(seen, each) for each in seen.sidecars))
    routed = f"{len(seen.seed.holders)} of {count(len(seen.sidecars), 'pod')}"
    print_lines([*lines, [], [f"{routed} can be reached at UDP port {config.listen_port}."]])
    return 0


def _cells(seen: RouterInspection, sidecar: Sidecar) -> list[Cell]:
    name, why = sidecar.pod.name, seen.why_not(sidecar)
    addresses, state = ",".join(map(str, sidecar.pod.addresses)), seen.seed.state(sidecar)
    flows = str(seen.answered[name]), str(seen.unanswered[name])
    return [name, addresses, (state, "red" if why else "green"), *flows, why]


def _document(seen: RouterInspection, sidecar: Sidecar) -> dict[str, object]:
    name = sidecar.pod.name
    return {
        "name": name,
        "addresses": sidecar.pod.addresses,
        "publicKey": sidecar.key or None,
        "state": seen.seed.state(sidecar),
        "flows": seen.answered[name],
        "unansweredFlows": seen.unanswered[name],
        "whyNot": seen.why_not(sidecar) or None,
    }
