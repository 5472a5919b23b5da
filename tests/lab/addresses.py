"""The lab's address plan. Its own links stay in 100.126.0.0/15 and fd00:1ab::/32; the rest is for tests."""

from ipaddress import ip_address, ip_network

ACCESS_V4 = "10.254.0.0/16"
ACCESS_V6 = "fd00:254::/64"
KUBELET_PORT = 10250

API_SERVER = "100.127.255.1"
API_LINKS = ip_network("100.126.0.0/16")

SEED = "100.127.0.1"
POD = "100.127.0.2"
VPN_SERVER = "100.127.3.1"
VPN_CLIENT = "100.127.3.2"

# The rest are pairs: IPv4, IPv6.
TUNNEL_GATEWAY = ("100.127.1.1", "fd00:1ab:1::1")
TUNNEL_POD = ("100.127.1.2", "fd00:1ab:1::2")
GATEWAY = ("100.127.2.1", "fd00:1ab:2::1")
NODES_ROUTER = ("100.127.2.2", "fd00:1ab:2::2")


def on_link(pair: tuple[str, str]) -> list[str]:
    """A pair of the addresses above, with the prefix length of their link."""
    return [f"{pair[0]}/24", f"{pair[1]}/64"]


def access_address(node_address: str) -> str:
    """The access network plus the node's last two octets, or its last 64 bits in IPv6."""
    address = ip_address(node_address)
    network = ip_network(ACCESS_V4 if address.version == 4 else ACCESS_V6)
    return str(network[int(address) % network.num_addresses])
