"""The story."""

import json
import shlex
import sys
import time
from pathlib import Path

from ..egress import EgressSocket
from ..host import Host
from ..kubelet import why_no_kubelet
from ..lab import Lab
from ..programs import LabError
from .stages import Listeners, RealCluster
from .telling import PATIENCE, check, heading, say, show

Stage = RealCluster | Listeners


def main() -> int:
    try:
        with Lab() as lab:
            tell(lab)
            leftovers = [lab.directory, *(Path(f"/proc/{host.namespaces.pid}") for host in lab.hosts)]
        check("the lab is gone", lambda: [path for path in leftovers if path.exists()], [], PATIENCE)
    except (AssertionError, LabError, OSError) as error:
        print(f"\nThe demo failed: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    heading("Done. The lab's namespaces, processes and files are gone.")
    return 0


def tell(lab: Lab) -> None:
    require_wireguard(lab.host("trial"))
    heading("1. Start a control plane in a seed, and its cluster behind NAT")
    stage = set_the_stage(lab)
    stage.describe()

    heading("2. The API server can reach no kubelet, webhook or pod")
    stage.try_everything(works=False)
    stage.try_the_seed(is_open=True)

    heading("3. Start two gateways, and the sidecar with its egress socket")
    start_product(stage)
    stage.use_the_socket()

    heading("4. Now it reaches them all, and the tenant cannot reach the seed")
    stage.try_everything(works=True)
    stage.try_the_seed(is_open=False)

    heading("5. Kill the gateway in use")
    name = in_use(stage)
    (victim,) = (host for host in stage.gateways if host.name == name)
    began = time.monotonic()
    victim.ip("link set dev eth0 down")  # first, so that nothing of it says goodbye
    victim.close()
    check("the other gateway takes over", stage.reaches_the_kubelet, timeout=PATIENCE)
    say(f"{name} is dead. New connections worked again after {time.monotonic() - began:.1f} s.")
    check("it is not in use", lambda: in_use(stage) != name)
    stage.try_everything(works=True)
    show("kubeletdnat status", stage.control_plane.kubeletdnat("status").stdout)


def require_wireguard(host: Host) -> None:
    kinds = "link add trial type wireguard", "tuntap add trial mode tun"
    if all(host.run("ip", *kind.split(), check=False).returncode for kind in kinds):
        raise LabError("the kernel has no WireGuard, and this user cannot open /dev/net/tun for wireguard-go")


def set_the_stage(lab: Lab) -> Stage:
    """The fullest that this machine can run."""
    if not (reason := why_no_kubelet()):
        try:
            return RealCluster(lab)
        except LabError as error:
            reason = f"the full lab did not start ({str(error).splitlines()[0].rstrip(':')})"
            for host in reversed(lab.hosts):
                host.close()
    say(f"Listeners stand in for the kubelet and the webhook: {reason}.")
    return Listeners(lab)


def start_product(stage: Stage) -> None:
    say("No network is named. In a pod, --install-gateways would start the gateways too.")
    ends = [(host, ["--role", "gateway"]) for host in stage.gateways]
    started = []
    for host, own in [*ends, (stage.control_plane, ["--endpoint", stage.endpoint, *EgressSocket.flags])]:
        say(f"{host.name:<13} $ kubeletdnat run --wireguard {shlex.join(own)}")
        started.append(host.sidecar("--wireguard", *own, "--kubeconfig", stage.kubeconfig))
    for sidecar in started:
        sidecar.wait_ready()
    check("both answer", lambda: [each["state"] for each in gateways(stage)], ["answering"] * 2, PATIENCE)
    say("Both gateways have called the control plane, and answer its checks.")


def gateways(stage: Stage) -> list[dict]:
    return json.loads(stage.control_plane.kubeletdnat("status", "--output", "json").stdout)["gateways"]


def in_use(stage: Stage) -> str:
    (name,) = (gateway["holder"] for gateway in gateways(stage) if gateway["inUse"])
    return name


if __name__ == "__main__":
    sys.exit(main())
