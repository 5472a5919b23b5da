"""Are our rules in the kernel?"""

import re

from chains.addresses import Destination
from chains.ruleset import is_refusal
from kubeletdnat.doctor.evidence import RESTORE, Evidence
from kubeletdnat.doctor.findings import Finding, broken, count, first_of, ok, skipped, warning

# A fixed rule tells its purpose by its chain, in either backend's language. The rest lead to translations.
_PURPOSES = {
    "flow": re.compile(r"^chain flows\b|KDNAT-\w+-(hide-)?flows\b| fully-random$"),
    "masquerade": re.compile(r"^chain hide(-pods)?:|^set nodes[46]:|KDNAT-\w+-(hide|nodes)\b|-j MASQUERADE$"),
    "filter": re.compile(r"^chain (relay|seal|confine|clamp-\w+):|KDNAT-\w+-(relay|seal|confine|clamp)\b"),
    "prefix": re.compile(r" prefix to | -j NETMAP "),
    "exemption": re.compile(r"^chain translate: (?!iifname).* return$|^-A KDNAT-\w+-remote .* -j RETURN$"),
}


def missing(evidence: Evidence, purpose: str) -> list[str]:
    def purpose_of(line: str) -> str:
        return next((name for name, pattern in _PURPOSES.items() if pattern.search(line)), "jump")

    lines = [line for line in evidence.rules.missing if purpose_of(line) == purpose]
    return [f"`{line}`" for line in sorted(lines, key=lambda line: ": type " in line)]  # declarations last


def check_rule(evidence: Evidence) -> Finding:
    if not evidence.knows_nodes:
        return skipped("needs the Nodes")
    if not evidence.translations:
        return skipped("there is no translation to look for")
    wrong = [
        f"{key} of {planned.node.name} should go to {to}, but {_instead(evidence, key)}"
        for planned, key, to in evidence.translations
        if evidence.rules.affects(key)
    ]
    if wrong:
        return broken(first_of(wrong), RESTORE)
    if evidence.asked_for:
        return ok(", ".join(f"{key} -> {to}" for _, key, to in evidence.translations[:4]))
    if stale := sorted(evidence.rules.translations, key=Destination.sort_key):
        return warning(f"the kernel translates {first_of(list(map(str, stale)))}, which no Node has", RESTORE)
    return ok(f"{count(len(evidence.translations), 'translation')} in the kernel")


def _instead(evidence: Evidence, key: Destination) -> str:
    if change := evidence.rules.translations.get(key):
        if is_refusal(change.before):
            return "the kernel refuses it"
        return f"the kernel sends it to {change.before}" if change.before else "the kernel has no rule for it"
    network = next(network for network in evidence.rules.unlinked if key.address in network)
    return f"the jump to the chain for {network} is missing"


def check_jump(evidence: Evidence) -> Finding:
    config = evidence.config
    packets = "connections made here" if config.role.dials else f"packets from {config.interface}"
    if lacking := missing(evidence, "jump"):
        return broken(f"{packets} miss our rules: the kernel lacks {first_of(lacking)}", RESTORE)
    return ok(f"{packets} meet our rules")


def check_masquerade(evidence: Evidence) -> Finding:
    if lacking := missing(evidence, "masquerade"):
        return broken(f"answers have no way back: the kernel lacks {first_of(lacking)}", RESTORE)
    if evidence.config.role.relays:
        return ok("relayed connections take this host's address")
    return ok(f"connections into {evidence.config.interface} take its address")


def check_flows(evidence: Evidence) -> Finding:
    if lacking := missing(evidence, "flow"):
        return broken(f"no new flow reaches a replica: the kernel lacks {first_of(lacking)}", RESTORE)
    endpoints = ", ".join(str(balancer.endpoint) for balancer in evidence.frame.balancers)
    return ok(f"each replica behind {endpoints} gets a UDP flow of its own")


def check_filters(evidence: Evidence) -> Finding:
    frame = evidence.frame
    duties = (
        (frame.path_mtu, f"clamp TCP to MTU {frame.path_mtu}"),
        (frame.guarded, "drop packets for unused access addresses"),
        (frame.sealed, "keep nodes from connecting to this pod"),
        (frame.drops_unlisted, "forward to nothing that is not listed"),
        (frame.remapped and not frame.inbound, f"confine remote networks to {frame.interface}"),
    )
    rules = "the rules that " + " and ".join(duty for applies, duty in duties if applies)
    if lacking := missing(evidence, "filter"):
        return broken(f"{rules} are incomplete: the kernel lacks {first_of(lacking)}", RESTORE)
    return ok(f"{rules} are in place")
