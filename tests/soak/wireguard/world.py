"""The network, and what can be seen of it without the product."""

import itertools
import re
import socket
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from tests.lab import ACCESS_V4, ACCESS_V6, Host, Lab, LabError, eventually
from tests.lab.gateways import Gateways
from tests.lab.host import Argument
from tests.lab.mesh import Machine, Mesh, Replica, Worker

from ..end import DEADLINE
from ..traffic import Target
from .api import ApiInReplica, Policy
from .traffic import CLIENT_PORTS

# Short, so that faults can outlast it. In the mesh, a node takes 16 s to give up a flow.
MEMBER_TTL, _MESH_MEMBER_TTL = 10, 40
DATABASE_PORT, HTTPS_PORT = 5432, 443


class Twin(NamedTuple):
    """A kubelet that has a Node only during a fault."""

    name: str
    address: str
    is_remote: bool  # whether a remote network holds it


# Each junior clashes with an elder. They are in this order by name too, since ages have whole seconds.
_TWINS_NETWORK = "10.8.0.0/15"
ELDERS = [Twin("elder-remote", "10.8.1.5", True), Twin("elder", "10.20.2.5", False)]
JUNIORS = [Twin("junior-remote", "10.9.1.5", True), Twin("junior", "10.21.2.5", False)]
TWINS = ELDERS + JUNIORS
IMPOSTOR = Twin("impostor", "10.20.3.5", False)

# Replicas may call their database, and send WireGuard and the error for a closed port while it is dead.
_SEED = """
iifname != "br0" accept
udp sport 7838 accept
fib daddr type local tcp dport 5432 accept
icmp type destination-unreachable icmp code port-unreachable accept
icmpv6 type destination-unreachable icmpv6 code port-unreachable accept
icmpv6 type { 133-137, 143 } accept
jump leaking
"""
# Member, access and transit addresses exist only inside the tunnel.
_INSIDE = (
    f"ip {{0}} {{{{ 198.19.0.0/16, {ACCESS_V4}, 240.0.0.0/4 }}}} jump leaking\n"
    f"ip6 {{0}} {{{{ fd6b:646e:6174::/64, {ACCESS_V6} }}}} jump leaking\n"
)
_CLUSTER = (
    _INSIDE.format("saddr")
    + _INSIDE.format("daddr")
    + 'iifname "br0" ip daddr != 10.96.0.0/12 fib daddr oifname "eth0" ip protocol tcp jump leaking'
)
_WATCH = """
table inet lab_leaks {{
    counter leaked {{ }}
    set tcp4 {{ typeof ip saddr . tcp sport . ip daddr . tcp dport; flags dynamic; }}
    set tcp6 {{ typeof ip6 saddr . tcp sport . ip6 daddr . tcp dport; flags dynamic; }}
    set kinds {{ typeof tcp flags; flags dynamic; }}
    chain leaking {{
        counter name leaked
        add @kinds {{ tcp flags }}
        add @tcp4 {{ ip saddr . tcp sport . ip daddr . tcp dport }}
        add @tcp6 {{ ip6 saddr . tcp sport . ip6 daddr . tcp dport }}
    }}
    chain arriving {{
        type filter hook prerouting priority raw
        {}
    }}
}}
"""


class World(Gateways):
    """Three replicas and two nodes, in dual stack. There are two gateways, or the nodes have agents."""

    api: ApiInReplica

    def __init__(self, lab: Lab, backend: str, *, is_mesh: bool) -> None:
        super().__init__(lab, ApiInReplica(lab), (4, 6))
        self.is_mesh = is_mesh
        self.common_flags = [
            f"--backend={backend}",
            f"--member-ttl={_MESH_MEMBER_TTL if is_mesh else MEMBER_TTL}s",
        ]
        for segment in (self.seed, self.cluster):
            # Or a bridge takes its lowest port's address, and a new pod would cut off the others.
            segment.switch.host.ip(f"link set dev {segment.switch.name} address 02:00:00:00:01:01")
        for name in ("node-a", "node-b"):
            self.add_worker(name, register=False)
        self._numbers = (n for n in itertools.cycle(range(30, 250)) if not self._is_taken(n))
        for _ in range(3):
            self.add_replica()
        for _ in range(0 if is_mesh else 2):
            self.add_gateway()
        self.borders = {"the seed": self.balancer.host, "the hosted cluster's network": self.router}
        for router, rules in zip(self.borders.values(), (_SEED, _CLUSTER), strict=True):
            router.nft(_WATCH.format(rules))
        self.api.move(self.replicas[0])
        self.api.start()
        for worker in self.workers:
            worker.register()
        first = self.workers[0]
        address = first.pod_address if is_mesh else self.services(first)[0]
        self.policy = Policy(lab, self.api, first.pod, address, is_service=not is_mesh)
        self.database = self.seed.addresses(1)[0]
        if not is_mesh:
            self._add_bystanders()

    @property
    def far_ends(self) -> list[Machine]:
        return self.workers if self.is_mesh else self.gateways

    @property
    def members(self) -> list[Machine]:
        return [*self.far_ends, *self.replicas]

    def flags(self, role: str) -> list[Argument]:
        if self.is_mesh:
            return Mesh.flags(self, role) + self.common_flags
        return [*super().flags(role), "--remote-network", _TWINS_NETWORK]

    def start_api(self) -> None:
        """If its pod is gone, in the newest. As in the shipped pods, `prepare` comes first."""
        if not self.api.home:
            self.api.move(self.replicas[-1])
            self.api.home.command("prepare")
        self.api.start()

    def wait_known(self, machine: Machine, others: list[Machine]) -> None:
        """Until it is a peer of each."""

        def is_known() -> bool:
            with suppress(LabError):  # it has no interface yet
                return all(machine.key in other.peers() for other in others)
            return False

        machine.agent.process.wait_until(is_known, DEADLINE)

    def wait_renewed(self) -> None:
        """Until every member has written its Lease afresh."""
        began, members = datetime.now(UTC), {member.key: member.name for member in self.members}

        def unrenewed() -> list[str]:
            leases = self.leases() | self.gateway_leases()
            times = {key: datetime.fromisoformat(lease["spec"]["renewTime"]) for key, lease in leases.items()}
            return [name for key, name in members.items() if times.get(key, began) <= began]

        eventually(unrenewed, DEADLINE, equals=[])

    def add_replica(self) -> Replica:
        replica = super().add_replica()
        # Before its controller dials, or that could hold a port that a client will want.
        replica.host.sysctl("net.ipv4.ip_local_reserved_ports", f"{CLIENT_PORTS[0]}-{CLIENT_PORTS[-1]}")
        return replica

    def remove(self, machine: Machine) -> None:
        machine.listeners.close()  # or their socket would keep its network alive
        super().remove(machine)

    def targets(self, worker: Worker) -> list[Target]:
        """Its kubelet, its pod and, through a gateway, that pod's Service."""
        targets = [Target(address, worker.name, address) for address in worker.addresses]
        for dialled in [worker.pod_addresses] + ([] if self.is_mesh else [self.services(worker)]):
            pairs = zip(dialled, worker.pod_addresses, strict=True)
            targets += [Target(address, worker.pod.name, arrival) for address, arrival in pairs]
        return targets

    def leaks(self) -> list[str]:
        """Since the last call."""
        found = []
        for place, router in self.borders.items():
            if count := int(
                re.search(r"packets (\d+)", router.nft("reset counter inet lab_leaks leaked\n"))[1]
            ):
                table = " ".join(router.nft("list table inet lab_leaks\n").split())
                tcp = re.findall(r"elements = \{ (.*?) \}", table)
                found.append(f"{count} packets leaked into {place}. TCP's ends and flags: {tcp}")
        return found

    def _add_bystanders(self) -> None:
        """What Nodes that come and go can claim, and where their connections would arrive."""
        first, second = self.workers
        self.lab.listeners(self.balancer.host, "database", DATABASE_PORT)
        self.lab.listeners(first.pod, first.pod.name, HTTPS_PORT)
        for port in (DATABASE_PORT, HTTPS_PORT):
            second.listeners.listen(port)
        for name, address, _ in (*TWINS, IMPOSTOR):
            second.host.ip(f"address add {address} dev lo")
            second.listeners.register(name, address)
            self.router.ip(f"route add {address} via {second.address}")

    def _is_taken(self, number: int) -> bool:
        return any(each.address.endswith(f".{number}") for each in (*self.gateways, *self.replicas))


def answers(host: Host, address: str, port: int) -> bool:
    """Whether one SYN gets an answer. Port 0 can only refuse."""
    with host.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe, suppress(OSError):
        probe.settimeout(0.25)
        try:
            probe.connect((address, port))
        except ConnectionRefusedError:
            return port == 0
        return True
    return False
