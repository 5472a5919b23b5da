"""Tenants behind one UDP address. One API server is the seed's and every tenant's, which saves much time.

    replicas --- routers --- seed (balancer, NAT) --- internet --- a NAT for each tenant --- gateways, nodes

All tenants have the same addresses for their nodes, pods and Services.
"""

import base64
import itertools
import os
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from ipaddress import ip_network
from pathlib import Path

from .apiserver import ApiServer
from .gateways import Balancer, Gateways
from .handshake import with_macs
from .host import Argument, Host
from .lab import Lab
from .links import link
from .mesh import Machine, Mesh, Replica, Segment
from .nodes import Object
from .process import Process
from .product import Sidecar

READ_PODS = [{"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]}]
STAND_INS = ip_network("10.200.0.0/16")
_PROGRAMS = Path(__file__).parent


def handshake_for(key: str) -> bytes:
    """A router takes it for a real one."""
    return with_macs(b"\1\0\0\0" + os.urandom(112), base64.b64decode(key))


class Router(Machine):
    role = "router"

    @property
    def flags(self) -> list[Argument]:
        return ["--kubeconfig", self.mesh.router_kubeconfig]

    def start(self, *more: Argument) -> Sidecar:
        process = self.host.spawn(self.host.program(), "router", *self.flags, *more)
        self.agent = Sidecar(self.host, process, 8090)
        return self.agent

    def command(self, name: str, *more: Argument, check: bool = True) -> str:
        return super().command(name, "--role=router", *more, check=check)

    def handshakes(self, result: str) -> float:
        return self.agent.metrics().value("kubeletdnat_router_handshakes_total", result=result)

    def flows(self) -> list[str]:
        """By what the kernel says."""
        listed = self.host.run("conntrack", "--dump", "--proto", "udp", "--dst-nat").stdout
        return listed.splitlines()


class Tenant(Gateways):
    """It has a namespace, for its Leases and for its replicas' pods."""

    def __init__(self, seed: "RoutedSeed", name: str) -> None:
        self.lab, self.api, self.families, self.name = seed.lab, seed.api, seed.families, name
        self.internet, self.seed, self.balancer, self._seed = seed.internet, seed.segment, seed.balancer, seed
        self.workers, self.replicas, self.segments = [], [], seed.segments
        self._kubeconfigs, self._numbers = seed._kubeconfigs, seed._numbers
        self.furnish(self.add_nat(("10.1.1.", "fd00:1:1::")))
        self.common_flags += [f"--member-namespace={name}", f"--selector=tenant={name}"]
        self._numbers = itertools.count(250)  # the same node in every tenant
        self.add_worker(f"{name}-node", register=False).register(labels={"tenant": name})
        self._numbers = seed._numbers

    def rebalance(self) -> None:
        """The balancer knows only the routers."""

    def add_replica(self, name: str = "", behind: Segment | None = None) -> Replica:
        """With its pod."""
        replica = super().add_replica(name)
        self._seed.add_pod(self.name, replica.name, self.seed.addresses(replica.number))
        return replica

    def remove(self, machine: Machine) -> None:
        if machine in self.replicas:
            self._seed.delete_pod(self.name, machine.name)
        super().remove(machine)


class RoutedSeed(Mesh):
    def __init__(self, lab: Lab, api: ApiServer, routers: int = 1) -> None:
        """Nothing is started."""
        super().__init__(lab, api)
        self.segment = self.add_nat()
        self.balancer = Balancer(self.segment)
        # For its pod proxy.
        api.connect(self.balancer.host, f"{self.segment.prefixes[0]}0/24", str(STAND_INS))
        self.routers: list[Router] = []
        self._namespaces: set[str] = set()
        self._stand_ins = STAND_INS.hosts()
        lab.defer(self._delete_pods)
        for _ in range(routers):
            self.add_router()
        self.balance()

    @cached_property
    def router_kubeconfig(self) -> Path:
        return self.api.kubeconfig("router", READ_PODS)

    def add_router(self) -> Router:
        number = next(self._numbers)
        self.routers.append(Router(self, f"router-{number}", self.segment, number))
        return self.routers[-1]

    def remove_router(self, router: Router) -> None:
        """As when its pod is deleted. kube-proxy then forgets the flows that led there."""
        self.routers.remove(router)
        router.unplug()
        router.host.close()
        self.balance()
        self.forget_flows("--reply-src", router.address)

    def balance(self, **how: bool) -> None:
        self.balancer.serve((each.address for each in self.routers), **how)

    def forget_flows(self, *only: str) -> None:
        self.balancer.host.run("conntrack", "--delete", "--proto", "udp", *only, check=False)

    def add_tenant(self, name: str, replicas: int = 1, gateways: int = 1) -> Tenant:
        self._make_namespace(name)
        tenant = Tenant(self, name)
        for _ in range(replicas):
            tenant.add_replica()
        for _ in range(gateways):
            tenant.add_gateway()
        return tenant

    def start_routers(self) -> None:
        for agent in [router.start() for router in self.routers]:
            agent.wait_ready()

    def fleet(self, *flags: str):
        """From a machine that reaches only the API server."""
        return self._workstation.kubeletdnat("fleet", "--kubeconfig", self._operator, *flags, check=False)

    # Pods, for which the lab plays the kubelet

    def add_pod(self, namespace: str, name: str, addresses: Sequence[str], **metadata: object) -> None:
        self._make_namespace(namespace)
        ports = [{"name": "dnat-metrics", "containerPort": 8090}]
        pod = {
            "metadata": {"name": name, "labels": {"kubeletdnat.io/run": "true"}} | metadata,
            "spec": {"containers": [{"name": "kubeletdnat", "image": "any", "ports": ports}]},
        }
        self.api.request("POST", f"/api/v1/namespaces/{namespace}/pods", pod)
        ips = [{"ip": each} for each in addresses]
        self.set_pod_status(namespace, name, phase="Running", podIP=addresses[0], podIPs=ips)

    def set_pod_status(self, namespace: str, name: str, **status: object) -> Object:
        path = f"/api/v1/namespaces/{namespace}/pods/{name}/status"
        return self.api.request("PATCH", path, {"status": status})

    def delete_pod(self, namespace: str, name: str) -> None:
        self.api.request("DELETE", f"/api/v1/namespaces/{namespace}/pods/{name}?gracePeriodSeconds=0")

    def add_stand_ins(self, workloads: Iterable[str], size: int = 0) -> list[str]:
        """A pod for each, in the namespace `crowd`. Returns the addresses for `serve_stand_ins`."""
        pods = [(workload, str(next(self._stand_ins))) for workload in workloads]
        self._make_namespace("crowd")

        def add(workload: str, address: str) -> None:
            owner = {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": workload, "uid": workload}
            name = f"{workload}-{address.replace('.', '-')}"
            metadata = {"ownerReferences": [owner | {"controller": True}], "annotations": {"a": "a" * size}}
            self.add_pod("crowd", name, [address], **metadata)

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(add, *zip(*pods, strict=True)))
        return [address for _, address in pods]

    def serve_stand_ins(
        self, metrics: str = "", dead: Sequence[str] = (), hanging: Sequence[str] = ()
    ) -> None:
        """Each has the key `made_up_key(address)`, and these metrics."""
        host = self.lab.host("stand-ins")
        link((self.balancer.host, "crowd", []), (host, "eth0", []))
        self.balancer.host.ip(f"route add {STAND_INS} dev crowd")
        routes = [f"route add local {STAND_INS} dev lo", "route add default dev eth0"]
        host.ip("\n".join(routes))
        host.nft(
            "table ip lab_quiet { chain c { type filter hook input priority 0; udp dport 7838 drop; }; }\n"
        )
        if dead:
            refuse = f"ip daddr {{ {', '.join(dead)} }} meta l4proto tcp reject with tcp reset"
            host.nft(f"table ip lab {{ chain dead {{ type filter hook input priority 0; {refuse}; }}; }}\n")
        (page := host.directory / "metrics").write_text(metrics)
        host.spawn(sys.executable, "-I", _PROGRAMS / "stand_ins.py", page, *hanging).wait_for_output(
            "serving"
        )

    def flood(
        self, seconds: float, rate: int, sources: int, key: str = "", source: Host | None = None
    ) -> Process:
        """From many ports: garbage, and well-formed handshakes for no key and for this one."""
        addresses = ["0.0.0.0"] if source else [f"203.0.113.{n + 1}" for n in range(sources)]
        packet = handshake_for(key).hex() if key else ""
        program = sys.executable, "-I", _PROGRAMS / "flood.py"
        flood = (source or self.strangers).spawn(
            *program, self.balancer.endpoint, seconds, rate, packet, *addresses, name="flood"
        )
        flood.wait_for_output("flooding")
        return flood

    @cached_property
    def strangers(self) -> Host:
        """On the lab's internet, with all of 203.0.113.0/24."""
        self.internet.plug(host := self.lab.host("strangers"), next(self._numbers))
        host.ip("route add local 203.0.113.0/24 dev lo")
        return host

    @cached_property
    def _workstation(self) -> Host:
        self.api.connect(host := self.lab.host("workstation"))
        return host

    @cached_property
    def _operator(self) -> Path:
        proxy = {"apiGroups": [""], "resources": ["pods/proxy"], "verbs": ["get"]}
        return self.api.kubeconfig("operator", [*READ_PODS, proxy])

    def _make_namespace(self, name: str) -> None:
        if name not in self._namespaces:
            namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}
            self.api.apply("/api/v1/namespaces", namespace)
            self._namespaces.add(name)

    def _delete_pods(self) -> None:
        for namespace in self._namespaces if self.api.process.running else ():
            self.api.request("DELETE", f"/api/v1/namespaces/{namespace}/pods?gracePeriodSeconds=0")
