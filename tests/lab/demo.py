"""The main job, shown on real components. It checks each thing that it says, and exits 1 if one is untrue."""

import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path

from .addresses import ACCESS_V4, KUBELET_PORT, access_address
from .apiserver import ApiServer
from .cluster import Cluster
from .kubelet import why_no_kubelet
from .lab import Lab
from .openvpn import OpenVpn, why_no_openvpn
from .pods import Pod
from .programs import LabError
from .topology import Topology
from .tunnel import Tunnel
from .waiting import eventually

WORKER = "10.1.1.11"
NEWCOMER, NEWCOMER_PUBLIC = "10.1.2.22", "192.0.2.102"
PATIENCE = 30


def main() -> int:
    try:
        with Lab() as lab:
            show(lab)
            leftovers = [lab.directory, *(Path(f"/proc/{host.namespaces.pid}") for host in lab.hosts)]
        check("the lab is gone", lambda: [path for path in leftovers if path.exists()], [])
    except (AssertionError, LabError, OSError) as error:
        print(f"\nThe demo failed: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    heading("Done. The lab's namespaces, processes and files are gone.")
    return 0


def show(lab: Lab) -> None:
    heading("1. Start a hosted control plane, and a node in somebody else's private network")
    topology, pod = start(lab)

    heading("2. Without kubeletdnat, the control plane cannot reach the node")
    if pod:
        kubectl_exec(pod, works=False)
    dial(topology, WORKER, None)

    heading("3. Start kubeletdnat at each end of the tunnel")
    flags, credentials = ["--node-access-network", ACCESS_V4], ["--kubeconfig", topology.api.kubeconfig()]
    say(f"control plane $ kubeletdnat run {shlex.join(flags)}")
    say(f"gateway       $ kubeletdnat run {shlex.join(flags)} --role gateway")
    ends = topology.start_both(*flags, *credentials)
    backends = {end.logs(msg="chose a backend")[0]["backend"] for end in ends}
    say(f"Both are ready, on {' and '.join(sorted(backends))}.")

    heading("4. Now it can, and the kernel carries every packet")
    if pod:
        kubectl_exec(pod, works=True)
    else:
        dial(topology, WORKER, "worker")
    trace(topology, WORKER)

    heading("5. A node joins, and then leaves")
    say(f"Node newcomer is created, with InternalIP {NEWCOMER} and ExternalIP {NEWCOMER_PUBLIC}.")
    topology.add_node("newcomer", internal=NEWCOMER, external=NEWCOMER_PUBLIC)
    dial(topology, NEWCOMER_PUBLIC, "newcomer")
    say("Node newcomer is deleted. Its machine still listens.")
    topology.api.delete_node("newcomer")
    dial(topology, NEWCOMER_PUBLIC, None)

    heading("6. Traffic does not depend on the controllers")
    goes_on = follow_logs(pod) if pod else hold_connection(topology)
    for end in ends:
        end.kill()
    say("Both controllers are killed with SIGKILL.")
    goes_on()
    writes = [end.host.writes() for end in ends]
    topology.start_both(*flags, *credentials)
    check("a restart writes nothing", lambda: [end.host.writes() for end in ends], writes, timeout=0)
    say("They restart, find their rules in place, and write nothing.")
    goes_on()


def start(lab: Lab) -> tuple[Topology, Pod | None]:
    """The fullest lab that this machine can run."""
    no_openvpn, no_kubelet = why_no_openvpn(), why_no_kubelet()
    tunnel = Tunnel if no_openvpn else OpenVpn
    say(f"kube-apiserver === {'veth' if no_openvpn else 'OpenVPN'} === gateway --- worker ({WORKER})")
    if no_openvpn:
        say(f"A veth pair stands in for the VPN: {no_openvpn}.")
    if not no_kubelet:
        try:
            cluster = Cluster(lab, WORKER, tunnel=tunnel)
        except LabError as error:
            no_kubelet = f"the full lab did not start ({str(error).splitlines()[0].rstrip(':')})"
            for host in reversed(lab.hosts):
                host.close()
        else:
            say("The worker has a real kubelet, which runs the pod hello.")
            return cluster.topology, cluster.pod
    say(f"A listener stands in for the kubelet: {no_kubelet}.")
    topology = Topology(lab, tunnel=tunnel)
    topology.join(ApiServer(topology.control_plane))
    topology.add_node("worker", internal=WORKER)
    return topology, None


def kubectl_exec(pod: Pod, *, works: bool) -> None:
    say("$ kubectl exec hello -- hostname")
    result = pod.exec("hostname", check=False)
    say(f"  {(result.stdout + result.stderr).strip()}")
    if works:
        check("kubectl exec works", lambda: (result.returncode, result.stdout), (0, "hello\n"), timeout=0)
    else:
        refusal = f"{WORKER}:{KUBELET_PORT}: connect: connection refused"
        check("kubectl exec cannot reach the kubelet", lambda: refusal in result.stderr, True, timeout=0)


def dial(topology: Topology, address: str, name: str | None) -> None:
    def result() -> str:
        try:
            with topology.control_plane.stream(address) as stream:
                return f"{stream.answer.name} answers"
        except OSError as error:
            return (error.strerror or str(error)).lower()

    outcome = f"{name} answers" if name else "connection refused"
    check(f"dialling {address} gives '{outcome}'", result, outcome)
    say(f"The control plane dials {address}:{KUBELET_PORT}: {outcome}.")


def trace(topology: Topology, address: str) -> None:
    """Shows what each end's conntrack table made of the connection to a node."""
    access = access_address(address)
    for host, dialled, sent_to in [
        (topology.control_plane, address, access),
        (topology.gateway, access, address),
    ]:
        found = host.run("conntrack", "--dump", "--orig-dst", dialled, "--reply-src", sent_to).stdout
        check(
            f"{host.name} translates {dialled} to {sent_to}", lambda found=found: bool(found), True, timeout=0
        )
        say(f"{host.name:<13} rewrote {dialled} -> {sent_to}")


def follow_logs(pod: Pod) -> Callable[[], None]:
    """Opens a stream, and gives a way to show that it lives."""
    say("$ kubectl logs -f hello &")
    stream = pod.follow_logs()
    stream.wait_for_output("tick 1\n", PATIENCE)

    def goes_on() -> None:
        unwritten = f"tick {len(pod.logs().stdout.splitlines()) + 3}"
        stream.wait_for_output(f"{unwritten}\n", PATIENCE)
        say(f"  {unwritten}")

    return goes_on


def hold_connection(topology: Topology) -> Callable[[], None]:
    say("The control plane opens a connection to the worker.")
    stream = topology.control_plane.stream(WORKER, timeout=PATIENCE)
    topology.lab.defer(stream.close)

    def goes_on() -> None:
        check("the connection lives", lambda: stream.echoes(1_000_000, PATIENCE), True, timeout=0)
        say("  1 MB goes there and back on that connection.")

    return goes_on


def check(claim: str, probe: Callable[[], object], expected: object, timeout: float = PATIENCE) -> None:
    try:
        eventually(probe, timeout, equals=expected)
    except AssertionError:
        raise AssertionError(f"it is not true that {claim} (got {probe()!r})") from None


def heading(text: str) -> None:
    is_bold = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    print(f"\n\033[1m{text}\033[0m" if is_bold else f"\n{text}", flush=True)


def say(text: str) -> None:
    print(f"   {text}", flush=True)


if __name__ == "__main__":
    sys.exit(main())
