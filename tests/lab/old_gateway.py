"""The gateway that people run today, for testing the control plane's end alone."""

from .addresses import access_address
from .host import Host

_RULES = """
table inet lab_old_gateway {{
    map nodes4 {{ type ipv4_addr : ipv4_addr; }}
    map nodes6 {{ type ipv6_addr : ipv6_addr; }}
    chain arriving {{
        type nat hook prerouting priority dstnat
        dnat ip to ip daddr map @nodes4
        dnat ip6 to ip6 daddr map @nodes6
    }}
    chain leaving {{
        type nat hook postrouting priority srcnat
        iifname "{interface}" masquerade
    }}
}}
"""


class OldGateway:
    """Sends each access address to the node with the same last two octets, and masquerades.

    The original has no IPv6; this one keeps the last 64 bits there.
    """

    def __init__(self, host: Host, interface: str = "tun0") -> None:
        self.host = host
        self._targets: dict[str, str] = {}
        host.forward()
        host.nft(_RULES.format(interface=interface))

    def add(self, *node_addresses: str) -> None:
        """Of two nodes with one access address, the later gets it."""
        self._targets.update({access_address(address): address for address in node_addresses})
        script = []
        for name, is_v6 in (("nodes4", False), ("nodes6", True)):
            script.append(f"flush map inet lab_old_gateway {name}")
            pairs = [f"{access} : {node}" for access, node in self._targets.items() if (":" in node) == is_v6]
            if pairs:
                script.append(f"add element inet lab_old_gateway {name} {{ {', '.join(pairs)} }}")
        self.host.nft("\n".join(script) + "\n")

    def remove(self) -> None:
        """Takes its rules away, for the product to replace it. Forwarding stays on."""
        self.host.nft("delete table inet lab_old_gateway\n")
