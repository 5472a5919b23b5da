"""Replicas behind one balanced UDP port, and a hosted cluster behind NAT. There is no other way in.

replicas --- seed (balancer, NAT) --- internet --- NAT --- gateways, nodes and their pods
"""

import itertools
from collections.abc import Iterable
from typing import Self

from .addresses import ACCESS_V4, ACCESS_V6
from .apiserver import ApiServer
from .host import Argument, Environment
from .lab import Lab
from .listeners import Caller
from .mesh import KEY, LEASES, PATIENCE, Machine, Mesh, Replica, Segment, Worker
from .nodes import Object
from .product import Sidecar
from .waiting import eventually

PORT = 443  # not WireGuard's own, so the balancer translates ports too
LANE_1_IS_OPEN, DEFAULT_ACCESS = "255.255.255.255/32", "243.0.0.0/8"
PODS, SERVICES = ("10.244.0.0/16", "fd00:244::/48"), ("10.96.0.0/12", "fd00:96::/108")


class Balancer:
    """Sends each UDP flow for its address to a random replica, as a Service does."""

    def __init__(self, segment: Segment) -> None:
        self.host, self.address = segment.switch.host, segment.outside
        self.endpoint = f"{self.address}:{PORT}"
        self.host.nft("insert rule ip lab_nat passing ct status dnat accept\nadd table ip lab_balancer\n")

    def serve(self, addresses: Iterable[str], *, affinity: bool = False, in_turn: bool = False) -> None:
        """Flows that exist stay where they are."""
        addresses = list(addresses)
        how = "jhash ip saddr" if affinity else "numgen inc" if in_turn else "numgen random"
        pick = f"{how} mod {len(addresses)}"
        choices = ", ".join(f"{number} : {address} . 7838" for number, address in enumerate(addresses))
        rule = f"ip daddr {self.address} udp dport {PORT} dnat ip to {pick} map {{ {choices} }};"
        self.host.nft(
            "delete table ip lab_balancer\n"
            "table ip lab_balancer { chain balance { type nat hook prerouting priority dstnat; "
            f"{rule if addresses else ''} }}; }}\n"
        )


class Gateway(Machine):
    role = "gateway"


class Gateways(Mesh):
    """With `remote`, pods and Services are remote networks. Otherwise pods are the `--cluster-cidr`."""

    def __init__(
        self, lab: Lab, api: ApiServer, families: tuple[int, ...] = (4,), *, remote: bool = True
    ) -> None:
        super().__init__(lab, api, families)
        self.seed = self.add_nat()
        self.balancer = Balancer(self.seed)
        self.furnish(self.add_nat(), remote=remote)

    def furnish(self, cluster: Segment, *, remote: bool = True) -> None:
        self.gateways: list[Gateway] = []
        self.cluster, self.router = cluster, cluster.switch.host
        self.router.forward()
        self.router.nft(
            "table inet lab_services { chain translate { type nat hook prerouting priority dstnat; }; "
            "chain hide { type nat hook postrouting priority srcnat; ct status dnat masquerade; }; }\n"
        )
        self.common_flags: list[Argument] = []
        self.names_networks = True  # or else both ends have the defaults that come with the socket
        self._remote = remote
        self._names = itertools.count(1)

    @classmethod
    def of(
        cls,
        lab: Lab,
        api: ApiServer,
        families: tuple[int, ...] = (4,),
        *,
        replicas: int = 1,
        gateways: int = 2,
        remote: bool = True,
    ) -> Self:
        """With one node, named `worker`. Nothing is started."""
        world = cls(lab, api, families, remote=remote)
        world.add_worker("worker")
        for _ in range(replicas):
            world.add_replica()
        for _ in range(gateways):
            world.add_gateway()
        return world

    def flags(self, role: str) -> list[Argument]:
        flags: list[Argument] = ["--wireguard", "--role", role, "--kubeconfig", self.kubeconfig(role)]
        if not self.names_networks:
            return flags + self.common_flags
        flags += ["--node-access-network", ",".join(self.in_use([ACCESS_V4, ACCESS_V6]))]
        if not self._remote:
            flags += ["--cluster-cidr", ",".join(self.in_use(PODS))]
        if role != "node":
            remote = self.in_use(SERVICES) + (self.in_use(PODS) if self._remote else [])
            flags += ["--remote-network", ",".join(remote)]
        return flags + self.common_flags

    def add_worker(self, name: str, behind: Segment | None = None, *, register: bool = True) -> Worker:
        """Its pod is also behind a Service, at `services(worker)`."""
        worker = super().add_worker(name, self.cluster, register=register)
        worker.host.forward()
        for pods, pod, node, service in zip(
            worker.pod_cidrs, worker.pod_addresses, worker.addresses, self.services(worker), strict=True
        ):
            ip = "ip6" if ":" in node else "ip"
            self.router.ip(f"route add {pods} via {node}")
            self.router.nft(f"add rule inet lab_services translate {ip} daddr {service} dnat to {pod}\n")
        return worker

    def services(self, worker: Worker) -> list[str]:
        number = self.workers.index(worker) + 20
        return self.in_use([f"10.96.0.{number}", f"fd00:96::{number}"])

    def add_replica(self, name: str = "", behind: Segment | None = None) -> Replica:
        replica = super().add_replica(name or f"replica-{next(self._names)}", self.seed)
        replica.extra_flags = ["--endpoint", self.balancer.endpoint]
        self.rebalance()
        return replica

    def rebalance(self) -> None:
        self.balancer.serve(each.address for each in self.replicas)

    def add_gateway(self, name: str = "") -> Gateway:
        name = name or f"gateway-{next(self._names)}"
        self.gateways.append(Gateway(self, name, self.cluster, next(self._numbers)))
        return self.gateways[-1]

    def remove(self, machine: Machine) -> None:
        """As when its pod is deleted: its link goes with it."""
        (self.replicas if machine in self.replicas else self.gateways).remove(machine)
        self.rebalance()
        machine.unplug()
        machine.host.close()

    def start(self, *flags: Argument, env: Environment | None = None) -> list[Sidecar]:
        """Starts the gateways and the replicas, and waits until each replica hears each gateway."""
        agents = [machine.start(*flags, env=env) for machine in [*self.gateways, *self.replicas]]
        for agent in agents:
            agent.wait_ready()
        self.wait_connected()
        return agents

    def wait_connected(self) -> None:
        for replica in self.replicas:
            eventually(lambda one=replica: self.answering(one) >= len(self.gateways), PATIENCE)
        eventually(self.unreached, PATIENCE, equals=[])

    def answering(self, replica: Replica) -> float:
        return replica.agent.metrics().value("kubeletdnat_gateways", state="answering")

    def paths(self, replica: Replica) -> list[tuple[Caller, str, str]]:
        """Who calls which address, and who should answer: each kubelet, pod and Service."""
        return [
            (replica.caller, address, name)
            for worker in self.workers
            for addresses, name in (
                (worker.addresses, worker.name),
                (worker.pod_addresses + self.services(worker), worker.pod.name),
            )
            for address in addresses
        ]

    def unreached(self, *without: Machine) -> list[str]:
        paths = (path for replica in self.replicas if replica not in without for path in self.paths(replica))
        return [f"{caller.name} -> {to}" for caller, to, name in paths if caller.ask(to, timeout=2) != name]

    def in_use_by(self, replica: Replica) -> Gateway | None:
        """By what its WireGuard says."""
        allowed = replica.allowed()
        keys = [key for key in allowed if LANE_1_IS_OPEN in allowed[key]]
        access = self.in_use([ACCESS_V4, ACCESS_V6])[0] if self.names_networks else DEFAULT_ACCESS
        keys = keys or [key for key in allowed if access in allowed[key]]
        return next((each for each in self.gateways if each.known_key in keys), None)

    def standby_of(self, replica: Replica) -> Gateway:
        (standby,) = set(self.gateways) - {self.in_use_by(replica)}
        return standby

    def carrier(self, replica: Replica, address: str = "", timeout: float = 0.5) -> Gateway | None:
        """Of a new connection to the first node, by the source that the node sees."""
        answer = replica.caller.call(address or self.workers[0].address, timeout=timeout)
        return next((each for each in self.gateways if answer and answer.source in each.addresses), None)

    def forget_flows(self, replica: Replica | None = None) -> None:
        """The balancer forgets all of them, or the one that this replica has in use."""
        only = []
        if replica:
            port = replica.peers()[self.in_use_by(replica).known_key].endpoint.rpartition(":")[2]
            only = ["--reply-src", replica.address, "--reply-port-dst", port]
        command = "conntrack", "--delete", "--proto", "udp", *only
        # The tool gives up if a flow ends between its listing and its deleting.
        eventually(lambda: self.balancer.host.run(*command, check=False).returncode, equals=0)

    def replace(self, old: Gateway, *flags: Argument) -> Gateway:
        """As a Deployment does: the new one is ready before the old one gets SIGTERM."""
        (new := self.add_gateway()).start(*flags).wait_ready()
        assert old.agent.stop(PATIENCE) == 0
        self.remove(old)
        return new

    def gateway_leases(self) -> dict[str, Object]:
        """By the key that each announces."""
        found = self.api.request("GET", f"{LEASES}?labelSelector=kubeletdnat.io/gateway")["items"]
        return {lease["metadata"]["annotations"][KEY]: lease for lease in found}
