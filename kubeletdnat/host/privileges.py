"""Whether we may program the network at all."""

from pathlib import Path

from chains.errors import NEEDS_NET_ADMIN, KernelError

_NET_ADMIN = 12


def has_net_admin() -> bool:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return bool(int(status["CapEff"], 16) >> _NET_ADMIN & 1)


def require_net_admin() -> None:
    if not has_net_admin():
        raise KernelError(f"not permitted to read or change the network: {NEEDS_NET_ADMIN}")
