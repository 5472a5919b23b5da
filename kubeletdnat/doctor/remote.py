"""Are the remote networks translated, and is what belongs to the seed left alone?"""

from chains.ruleset import Purpose
from kubeletdnat.doctor import netfilter
from kubeletdnat.doctor.evidence import Evidence
from kubeletdnat.doctor.findings import Finding, first_of, ok, warning

ONE_DNAT = "a connection gets only one DNAT in a network namespace, and ours comes before kube-proxy's"
LEAVE_THE_HOST = (
    "Run the gateway in a pod with a network of its own. Or give the API server "
    "--enable-aggregator-routing, and both ends --aggregator-routing."
)


def check_remote_networks(evidence: Evidence) -> Finding:
    if fault := netfilter.lacking(evidence, Purpose.PREFIX, "a remote network is not translated"):
        return fault
    if fault := netfilter.lacking(evidence, Purpose.EXEMPTION, "what should stay local is captured"):
        return fault
    if captured := evidence.status.captured:
        flag = f"--keep-local {','.join(map(str, captured[:5]))}"
        return warning(
            f"the open connection to {first_of(captured)} is not mapped, "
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
    return ok(f"{networks}; kept local: {kept}" if kept else networks)
