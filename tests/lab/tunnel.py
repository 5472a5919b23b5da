"""The quick tunnel: a veth that behaves like a VPN's tun device."""

from .addresses import ACCESS_V4, ACCESS_V6, TUNNEL_GATEWAY, TUNNEL_POD, on_link
from .host import Host
from .links import bring_up, link, wait_for_carrier


class Tunnel:
    """Joins the pod and the gateway, once created. It has no route for the access networks unless pushed."""

    def __init__(
        self, pod: Host, gateway: Host, *, interface: str = "tun0", push_routes: bool = False
    ) -> None:
        self.pod = pod
        self.gateway = gateway
        self.interface = interface
        self.push_routes = push_routes

    def create(self) -> None:
        name = self.interface
        link((self.pod, name, on_link(TUNNEL_POD)), (self.gateway, name, on_link(TUNNEL_GATEWAY)))
        if self.push_routes:
            self.push()

    def delete(self) -> None:
        """Removes the interface at both ends."""
        self.pod.ip(f"link delete dev {self.interface}")

    def down(self) -> None:
        """Takes the pod's end down, which drops every route through it."""
        self.pod.ip(f"link set dev {self.interface} down")

    def up(self) -> None:
        self.pod.ip(bring_up(self.interface, on_link(TUNNEL_POD)))
        wait_for_carrier(self.gateway, self.interface)
        if self.push_routes:
            self.push()

    def push(self, *networks: str) -> None:
        """Adds routes in the pod as a VPN server would: by default, for the access networks."""
        for network in networks or (ACCESS_V4, ACCESS_V6):
            self.pod.ip(f"route add {network} dev {self.interface}")
