"""Keeping the kernel forwarding packets. Some CNI plugins turn it off."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from chains.errors import KernelError

_NET = Path("/proc/sys/net")
_IP_FORWARD, _IPV6_FORWARD = "ipv4/ip_forward", "ipv6/conf/all/forwarding"
_IPV6_ROUTES = Path("/proc/thread-self/net/ipv6_route")
_FROM_AN_ADVERTISEMENT = 0x40000  # RTF_ADDRCONF


def switched_off(names: Iterable[str]) -> list[str]:
    """Each is a path below /proc/sys/net."""
    return [name for name in names if _is_off(name) and (name != _IP_FORWARD or _not_forwarding())]


def local_ports() -> range:
    """Those that this host dials from, in both families."""
    least, most = map(int, (_NET / "ipv4/ip_local_port_range").read_text().split())
    return range(least, most + 1)


def dotted(name: str) -> str:
    """As `sysctl` and a pod's spec spell it."""
    return f"net.{name.replace('/', '.')}"


def remedy(name: str) -> str:
    return (
        f"set {dotted(name)}=1 in the pod's securityContext.sysctls, from a privileged init container, "
        "or on the host"
    )


def switch_on(wanted: Iterable[str], forward_ipv4: Callable[[str], None]) -> list[str]:
    """Returns the sysctls that were off. `forward_ipv4` sets one interface's switch without /proc/sys."""
    names = switched_off(wanted)
    for name in names:
        try:
            if name == _IPV6_FORWARD:
                _keep_advertised_routes()
            (_NET / name).write_text("1")
        except FileNotFoundError:
            continue
        except OSError as error:
            if name == _IPV6_FORWARD:
                raise KernelError(
                    f"forwarding is off and cannot be set ({error.strerror}): {remedy(name)}"
                ) from error
            for interface in _not_forwarding():
                forward_ipv4(interface)
    return names


def _not_forwarding() -> list[str]:
    """In IPv4 only the interfaces' own switches count. ip_forward just sets them all."""
    interfaces = {each.name for each in (_NET / "ipv4/conf").iterdir()} - {"all", "default", "lo"}
    return [each for each in sorted(interfaces) if _is_off(f"ipv4/conf/{each}/forwarding")]


def _keep_advertised_routes() -> None:
    """A host that forwards drops the default routes that routers advertised, unless accept_ra is 2."""
    for line in _IPV6_ROUTES.read_bytes().splitlines():
        _, length, *_, flags, interface = line.split()
        if not int(length, 16) and int(flags, 16) & _FROM_AN_ADVERTISEMENT:
            setting = _NET / "ipv6/conf" / os.fsdecode(interface) / "accept_ra"
            with suppress(FileNotFoundError):  # the interface has just gone
                if setting.read_text().strip() == "1":
                    setting.write_text("2")


def _is_off(name: str) -> bool:
    try:
        return (_NET / name).read_text().strip() == "0"
    except FileNotFoundError:
        return False  # the interface is not there yet, or the family is off and its routes say so
