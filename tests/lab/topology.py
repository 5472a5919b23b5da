"""The standard network, in which a node answers only if both ends translate and masquerade.

API server --- seed --- control_plane ===tun0=== gateway --- nodes
"""

import re
from typing import Any

from .addresses import (
    ACCESS_V4,
    ACCESS_V6,
    GATEWAY,
    KUBELET_PORT,
    NODES_ROUTER,
    POD,
    SEED,
    on_link,
)
from .apiserver import ApiServer
from .host import Argument, Host
from .lab import Lab
from .links import link
from .nodes import Addresses, Object, listed
from .old_gateway import OldGateway
from .product import Sidecar
from .tunnel import Tunnel

# Rejecting before routing answers at once, where ICMP errors would be rate-limited.
_SEED_RULES = f"""
table ip lab {{
    counter leaked {{ }}
    chain strays {{
        meta l4proto tcp reject with tcp reset
        drop
    }}
    chain arriving {{
        type filter hook prerouting priority raw
        ip daddr {ACCESS_V4} counter name leaked
        iifname "pod0" fib daddr type != local fib daddr oif missing jump strays
    }}
    chain leaving {{
        type nat hook postrouting priority srcnat
        oifname "api0" masquerade
    }}
}}
"""

# Access addresses pass untranslated, so that a test can see whether the product stops them.
_GATEWAY_RULES = f"""
table inet lab {{
    set open4 {{ type ipv4_addr; flags interval; elements = {{ {ACCESS_V4} }}; }}
    set open6 {{ type ipv6_addr; flags interval; elements = {{ {ACCESS_V6} }}; }}
    chain passing {{
        type filter hook forward priority filter + 10
        ct status dnat accept
        ip daddr @open4 accept
        ip6 daddr @open6 accept
        tcp flags & (syn | ack) == syn reject with tcp reset
    }}
}}
"""

# Every address is local but the gateway's, so only what the gateway masquerades can be answered.
_ANY_ADDRESS = f"""
route add local 0.0.0.0/0 dev lo
route add local ::/0 dev lo
route add {GATEWAY[0]} dev eth0 table local
route add {GATEWAY[1]} dev eth0 table local
"""


class Topology:
    def __init__(
        self,
        lab: Lab,
        api: ApiServer | None = None,
        *,
        tunnel: type[Tunnel] = Tunnel,
        connected: bool = True,
        **tunnel_options: Any,
    ) -> None:
        """Without `connected`, there is no tunnel interface until `tunnel.create()`."""
        self.lab = lab
        self.api: ApiServer | None = None
        self.old_gateway: OldGateway | None = None
        self.seed = lab.host("seed")
        self.control_plane = lab.host("control-plane")
        self.gateway = lab.host("gateway")
        self.nodes = lab.host("nodes")

        link((self.control_plane, "eth0", [f"{POD}/24"]), (self.seed, "pod0", [f"{SEED}/24"]))
        self.control_plane.ip(f"route add default via {SEED}")
        self.seed.forward()
        self.seed.nft(_SEED_RULES)

        link((self.gateway, "eth0", on_link(GATEWAY)), (self.nodes, "eth0", on_link(NODES_ROUTER)))
        self.gateway.ip("\n".join(f"route add default via {router}" for router in NODES_ROUTER))
        self.gateway.nft(_GATEWAY_RULES)
        self.nodes.ip(_ANY_ADDRESS)
        self.listeners = lab.listeners(self.nodes)

        self.tunnel = tunnel(self.control_plane, self.gateway, **tunnel_options)
        if connected:
            self.tunnel.create()
        if api:
            self.join(api)

    def join(self, api: ApiServer) -> None:
        """Lets the pod and the gateway reach an API server, which may be in the pod itself."""
        self.api = api
        if api.host is not self.control_plane:
            api.connect(self.seed)
        api.connect(self.gateway)

    def use_old_gateway(self) -> OldGateway:
        """Makes the gateway serve the nodes that are added from now on, without the product."""
        self.old_gateway = OldGateway(self.gateway, self.tunnel.interface)
        return self.old_gateway

    def start_both(self, *args: Argument) -> tuple[Sidecar, Sidecar]:
        """Runs the product in the pod and on the gateway, with the same flags, until both are ready."""
        sidecar = self.control_plane.sidecar(*args)
        gateway = self.gateway.sidecar(*args, "--role", "gateway")
        return sidecar.wait_ready(), gateway.wait_ready()

    def serve(self, name: str, *addresses: str, port: int = KUBELET_PORT) -> None:
        """Makes these addresses answer with a name, and tells the old gateway if there is one."""
        self.listeners.register(name, *addresses)
        self.listeners.listen(port)
        if self.old_gateway:
            self.old_gateway.add(*addresses)

    def add_node(self, name: str, internal: Addresses = (), external: Addresses = (), **more: Any) -> Object:
        """Serves a node and creates its Node. An ExternalIP answers only if there is no InternalIP."""
        assert self.api, "this topology has not joined an API server"
        internal, external = listed(internal), listed(external)
        self.serve(name, *(internal or external), port=more.get("port") or KUBELET_PORT)
        return self.api.add_node(name, internal, external, **more)

    def add_machine(self, name: str, *addresses: str) -> Host:
        """A host of its own behind the gateway, for a real kubelet. It too can reply only to the gateway."""
        machine = self.lab.host(name)
        interface = f"machine{len(self.lab.hosts)}"
        link((self.gateway, interface, GATEWAY), (machine, "eth0", addresses))
        self.gateway.ip("\n".join(f"route add {address} dev {interface}" for address in addresses))
        machine.ip("\n".join(f"route add {address} dev eth0" for address in GATEWAY))
        if self.api:
            self.api.connect(machine)
        if self.old_gateway:
            self.old_gateway.add(*addresses)
        return machine

    def let_through(self, network: str) -> None:
        """Stops the gateway rejecting untranslated connections to a network, such as the pods'."""
        self.gateway.nft(f"add element inet lab open{6 if ':' in network else 4} {{ {network} }}\n")

    def silence_seed(self) -> None:
        """Makes the seed drop stray packets without a word, so that a connect hangs as it does in life."""
        self.seed.nft("insert rule ip lab strays drop\n")

    def leaked(self) -> int:
        """How many packets for the IPv4 access network have left the pod by eth0."""
        return int(re.search(r"packets (\d+)", self.seed.nft("list counter ip lab leaked\n"))[1])
