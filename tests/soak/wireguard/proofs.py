"""After the last fault, each check is given real cause to fail, and must."""

import socket
from functools import partial

from tests.lab import KUBELET_PORT, access_address

from ..report import DELAYED, FAILED, RESET
from .rig import Rig
from .rules import rule


def prove_checks(rig: Rig) -> None:
    path, (_, other) = rig.paths[0], rig.world.workers
    replica, node = path.replica.host, path.worker
    filtering = partial(rule, replica, "filter", "output", 0)

    for host, address in ((replica, node.address), (other.host, "240.0.0.1")):
        with host.socket(socket.AF_INET, socket.SOCK_DGRAM) as stray:
            stray.sendto(b"", (address, 9))
    redirect = f"ip daddr {node.address} dnat ip to {access_address(other.address)}"
    with rule(replica, "nat", "output", -150, redirect):
        _expect(rig, "leaked into the seed", "leaked into the hosted cluster", "wrong node")

    refusal = f"tcp dport {KUBELET_PORT} reject with tcp reset"
    with filtering(refusal):
        rig.world.policy.server.close()
        _expect(rig, f"{FAILED}, with no excuse", f"{RESET}, with no excuse", "a write is refused")
        rig.world.policy.serve()

    with rig.outage(rig.through(path.replica)), filtering(refusal):
        path.try_everything()
    _expect(rig, f"{FAILED}, which no outage excuses")

    with filtering(f"tcp dport {KUBELET_PORT} tcp flags syn quota until 100 bytes drop"):
        _expect(rig, f"{DELAYED}, with no excuse")

    path.replica.agent.kill()
    _expect(rig, "exited by itself")


def _expect(rig: Rig, *complaints: str) -> None:
    found = "\n".join(rig.violations())
    for complaint in complaints:
        assert complaint in found, f"a check did not fail: {complaint!r} is not among\n{found}"
