"""What each role does. Other code asks a role for a capability, and never which role it is."""

from dataclasses import dataclass

_MEMBER, _GATEWAY = "kubeletdnat.io/member", "kubeletdnat.io/gateway"


@dataclass(frozen=True)
class Role:
    name: str
    # Connections start on this host and leave by the tunnel. Otherwise they arrive by it, and are forwarded.
    dials: bool = False
    # It stands at the tunnel's far end for every node.
    relays: bool = False
    # It stands for the Node that it runs on, and announces itself there.
    has_node: bool = False
    # It has no tunnel and follows no Nodes. It leads the gateways' flows to all the replicas of a seed.
    serves_a_seed: bool = False
    key_file: str | None = None
    # With --wireguard: the label of its own Lease, and those of the Leases that it follows.
    own_lease: str | None = None
    watched_leases: tuple[str, ...] = (_MEMBER, _GATEWAY)

    @property
    def has_lease(self) -> bool:
        """With --wireguard, it announces itself in a Lease."""
        return self.own_lease is not None

    def __str__(self) -> str:
        return self.name


CONTROL_PLANE = Role("control-plane", dials=True, own_lease=_MEMBER)
GATEWAY = Role("gateway", relays=True, own_lease=_GATEWAY)
NODE = Role("node", has_node=True, key_file="/var/lib/kubeletdnat/wireguard.key", watched_leases=(_MEMBER,))
ROUTER = Role("router", serves_a_seed=True)
ROLES = {role.name: role for role in (CONTROL_PLANE, GATEWAY, NODE, ROUTER)}
