"""Does the far side answer, and by the right way?"""

import contextlib
import time

from chains.conntrack import Conntrack
from kubeletdnat.config import GATEWAY
from kubeletdnat.doctor.case import RESTORE, Case
from kubeletdnat.doctor.findings import Finding, broken, count, first_of, ok, skipped
from kubeletdnat.host import wg
from kubeletdnat.observe.dial import Verdict, calls_to
from kubeletdnat.observe.probe import probe_all
from kubeletdnat.plan.planner import Outcome

_MOST_DIALLED = 20


def _expected_up(case: Case) -> list[Outcome]:
    return [outcome for outcome in case.outcomes if case.asked_for or outcome.node.ready]


def check_peers(case: Case) -> Finding:
    mesh, now = case.plan.mesh, time.time()
    peers = [peer for got in _expected_up(case) if mesh and (peer := mesh.peer_named(got.node.name))]
    if not peers:
        return skipped("there is no peer to look for")
    case.sync.read_peers()
    live, silent = case.sync.live_peers, []
    for peer in peers:
        if peer.key not in live:
            return broken(f"{peer.name} is not a peer of {case.config.interface}", RESTORE)
        if lacking := peer.allowed - live[peer.key].allowed:
            return broken(f"the peer {peer.name} lacks the allowed IPs {min(map(str, lacking))}", RESTORE)
        if (state := wg.handshake_state(live[peer.key], now)) != "fresh":
            since = "ever" if state == "never" else f"for {now - live[peer.key].handshake:.0f} s"
            endpoint = live[peer.key].endpoint or "unknown"
            silent.append(f"no handshake with {peer.name} {since}; its endpoint is {endpoint}")
    if silent:
        return broken(
            first_of(silent),
            "Check that its agent runs, and that UDP reaches that endpoint or ours. "
            "If both sides are behind NAT, one needs a forwarded port and --endpoint.",
        )
    oldest = now - min(live[peer.key].handshake for peer in peers)
    return ok(f"{count(len(peers), 'peer')}; the oldest handshake was {max(0, oldest):.0f} s ago")


def check_connect(case: Case) -> Finding:
    reachable = [outcome for outcome in _expected_up(case) if outcome.access]
    sample = reachable[:: -(-len(reachable) // _MOST_DIALLED) or 1]
    calls = [call for outcome in sample for call in calls_to(outcome.node.name, case.plan)]
    if not calls:
        return skipped("there is no node to connect to")
    with contextlib.closing(Conntrack()) as conntrack:
        results = list(probe_all(calls, case.netlink, conntrack))
    if failed := [(call, result) for call, result in results if result.verdict != Verdict.REACHED]:
        lines = [f"{call.node}: {result.detail}" for call, result in failed]
        return broken(
            first_of(lines), _remedy(case, failed[0][1].verdict, others_answer=len(failed) < len(results))
        )
    if case.asked_for:
        return ok("; ".join(result.detail for _, result in results))
    tried = "" if len(sample) == len(reachable) else f", a sample of {len(reachable)}"
    return ok(f"reached {count(len(sample), 'Ready node')}{tried}")


def _remedy(case: Case, verdict: Verdict, *, others_answer: bool) -> str:
    config = case.config
    if verdict == Verdict.WRONG_PATH:
        return (
            "The connection did not take our path. Look at `ip rule`, "
            "`ip route` and other programs' NAT rules."
        )
    if verdict == Verdict.REFUSED:
        return (
            "The packet got an answer, but not from a kubelet. Check that it runs, and listens on that port."
        )
    if others_answer or config.role == GATEWAY:
        return "Check that the node is up, and that its firewall lets the kubelet's port in."
    if config.wireguard:
        return "Run `kubeletdnat doctor` in that node's agent, and check its firewall."
    return (
        "All is well up to the tunnel. Check that the VPN is connected, "
        "then run `kubeletdnat doctor` on the gateway."
    )
