"""A real OpenVPN tunnel, which can stand in for the quick one."""

import os
from typing import Any

from .addresses import TUNNEL_GATEWAY, TUNNEL_POD, VPN_CLIENT, VPN_SERVER
from .host import Host
from .links import link
from .pki import Authority
from .process import Process
from .programs import LabError, find
from .tunnel import Tunnel


def why_no_openvpn() -> str | None:
    """Why OpenVPN cannot run on this machine, or None if nothing is known to stop it."""
    try:
        find("openvpn")
        os.close(os.open("/dev/net/tun", os.O_RDWR))
    except LabError as error:
        return str(error)
    except OSError as error:
        return f"OpenVPN cannot open /dev/net/tun ({error.strerror})"
    return None


class OpenVpn(Tunnel):
    """The gateway is the TLS server and the pod its client, over a link named wan0 that leads no further."""

    def __init__(self, pod: Host, gateway: Host, **options: Any) -> None:
        super().__init__(pod, gateway, **options)
        self._authority = Authority(gateway.directory / "openvpn")
        self._ends: list[Process] = []
        link((pod, "wan0", [f"{VPN_CLIENT}/24"]), (gateway, "wan0", [f"{VPN_SERVER}/24"]))

    def create(self) -> None:
        server = self._start(self.gateway, TUNNEL_GATEWAY, TUNNEL_POD, "--tls-server --dh none --proto udp4")
        # A first packet that finds nobody listening is sent again only after two seconds.
        server.wait_for_output("link local (bound)")
        role = f"--tls-client --remote {VPN_SERVER} --remote-cert-tls server"
        client = self._start(self.pod, TUNNEL_POD, TUNNEL_GATEWAY, role)
        self._ends = [server, client]
        for end in self._ends:
            end.wait_for_output("Initialization Sequence Completed")
        if self.push_routes:
            self.push()

    def delete(self) -> None:
        """Stops OpenVPN at both ends, and its interfaces go with it."""
        for end in self._ends:
            end.stop()

    def _start(self, host: Host, own: tuple[str, str], peer: tuple[str, str], role: str) -> Process:
        identity = self._authority.issue(host.name)
        options = f"""
            {role} --dev {self.interface} --dev-type tun --disable-dco --topology subnet --verb 3
            --ifconfig {own[0]} 255.255.255.0 --ifconfig-ipv6 {own[1]}/64 {peer[1]}
        """
        files = ["--ca", self._authority.certificate, "--cert", identity.certificate, "--key", identity.key]
        return host.spawn("openvpn", *options.split(), *files)
