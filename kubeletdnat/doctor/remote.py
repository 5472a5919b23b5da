"""Are the remote networks translated, and is what belongs to the seed left alone?"""

from chains.ruleset import Purpose
from kubeletdnat.doctor import netfilter
from kubeletdnat.doctor.evidence import RESTORE, Evidence
from kubeletdnat.doctor.findings import Finding, broken, first_of, ok, warning

ONE_DNAT = "a connection gets only one DNAT in a network namespace, and ours comes before kube-proxy's"
LEAVE_THE_HOST = (
    "Run the gateway in a pod with a network of its own. Or give the API server "
    "--enable-aggregator-routing, and both ends --aggregator-routing."
)


def check_remote_networks(evidence: Evidence) -> Finding:
    if missing := netfilter.missing(evidence, Purpose.PREFIX):
        return broken(f"a remote network is not translated: the kernel lacks {first_of(missing)}", RESTORE)
    if missing := netfilter.missing(evidence, Purpose.EXEMPTION):
        return broken(f"what should stay local is captured: the kernel lacks {first_of(missing)}", RESTORE)
    if captured := evidence.status.captured:
        flag = f"--keep-local {','.join(map(str, captured[:5]))}"
        return warning(
            f"the open connection to {first_of(list(map(str, captured)))} is not mapped, "
            "so it will be reset, and go to the hosted cluster when it is next dialled",
            f"If it is the seed's, give the sidecar `{flag}`. `kubeletdnat plan` lists them all.",
        )
    if evidence.host_node and not evidence.config.aggregator_routing:
        return warning(
            f"this gateway is in the host's network of {evidence.host_node}, "
            f"so it cannot reach ClusterIPs: {ONE_DNAT}",
            LEAVE_THE_HOST,
        )
    networks = ", ".join(f"{network} by {transit}" for network, transit in evidence.config.remote_networks)
    kept = ", ".join(map(str, evidence.frame.exempt))
    return ok(networks + f"; kept local: {kept}" * bool(kept))
