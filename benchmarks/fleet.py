"""The nodes that are measured, and the hosts that serve them."""

from ipaddress import IPv4Address

from tests.lab import ACCESS_V4, ApiServer, Host, Lab, link, node
from tests.lab.nodes import Object

NODE_BYTES = 10_000


def contiguous(number: int) -> str:
    return str(IPv4Address("10.1.0.1") + number)


def scattered(number: int) -> str:
    """Distinct addresses from 11.0.0.0 to 74.255.255.255, whose last 16 bits are distinct too."""
    return str(IPv4Address("11.0.0.0") + (number + 1) * 2654435761 % 2**30)


def fleet_node(number: int, **more) -> Object:
    """As in a public cloud: a private address from one range, and a public one from anywhere."""
    return node(f"node-{number}", contiguous(number), scattered(number), size=NODE_BYTES, **more)


def make_pod(lab: Lab, api: ApiServer | None, name: str = "pod") -> tuple[Host, Host]:
    """A host with a default route and a tunnel, and the host at the far end of both."""
    pod, far = lab.host(name), lab.host("far")
    link((pod, "eth0", ["100.127.0.2/24"]), (far, "eth0", ["100.127.0.1/24"]))
    link((pod, "tun0", ["100.127.1.2/24"]), (far, "tun0", ["100.127.1.1/24"]))
    pod.ip("route add default via 100.127.0.1")
    far.ip(f"route add local {ACCESS_V4} dev lo")
    for wrapper in (pod.directory / "bin").iterdir():  # the lab's counting scripts would be timed too
        wrapper.unlink()
    if api:
        api.connect(pod)
    return pod, far
