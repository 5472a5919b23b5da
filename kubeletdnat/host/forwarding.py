"""Keeping the kernel forwarding packets. Some CNI plugins turn it off."""

from pathlib import Path

from chains.errors import KernelError

_NET = Path("/proc/sys/net")


def switched_off(families: tuple[int, ...], interface: str) -> list[str]:
    """The sysctls that should be on and are not, as paths below /proc/sys/net."""
    names = {4: ["ipv4/ip_forward", f"ipv4/conf/{interface}/forwarding"], 6: ["ipv6/conf/all/forwarding"]}
    return [name for family in families for name in names[family] if _is_off(name)]


def remedy(name: str) -> str:
    sysctl = "net." + name.replace("/", ".")
    return (
        f"set {sysctl}=1 in the pod's securityContext.sysctls, from a privileged init container, "
        "or on the host"
    )


def switch_on(families: tuple[int, ...], interface: str) -> list[str]:
    """Returns the sysctls that were off."""
    names = switched_off(families, interface)
    for name in names:
        try:
            (_NET / name).write_text("1")
        except FileNotFoundError:
            continue
        except OSError as error:
            raise KernelError(
                f"forwarding is off and cannot be set ({error.strerror}): {remedy(name)}"
            ) from error
    return names


def _is_off(name: str) -> bool:
    try:
        return (_NET / name).read_text().strip() == "0"
    except FileNotFoundError:
        return False  # the interface is not there yet, or the family is off and its routes say so
