"""The hosted cluster, its seed, and the tunnel between them.

neighbour --+                                             +-- backend
services ---+-- seed -- control_plane ==tun0== gateway -- node (host-backend) -- outsider
"""

import json
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import yaml

from ..addresses import ACCESS_V4, API_SERVER
from ..host import Argument, Host
from ..kubelet import Kubelet, why_no_kubelet
from ..lab import Lab
from ..links import link
from ..manifests import MANIFESTS
from ..nodes import Object
from ..product import Sidecar
from ..programs import LabError, find
from ..rbac import READ_NODES
from ..tunnel import Tunnel
from . import probes, web
from .addresses import (
    CONTROL_PLANE_POD,
    GATEWAY_POD,
    NODE,
    NODE_NETWORK,
    OUTSIDER,
    POD_NETWORK,
    SERVICE_NETWORK,
    SHARED_POD,
)
from .kube_proxy import start_kube_proxy
from .probes import BACKEND, HOST_BACKEND, PROBES
from .seed import Seed

_AGGREGATOR_ROUTING, _SELECTOR = "--enable-aggregator-routing", "--egress-selector-config-file"
_BALANCER, _NAT = "192.0.2.2", "198.51.100.7"
_SERVICES = "/api/v1/namespaces/default/services"
_NODE_RULES = f"""
table ip lab {{
    counter strays {{ }}
    chain leaving {{ type nat hook postrouting priority srcnat; oifname "eth0" masquerade; }}
    chain arriving {{
        type filter hook prerouting priority raw
        ip daddr {{ {POD_NETWORK}, {SERVICE_NETWORK}, {NODE_NETWORK}, {API_SERVER} }} accept
        iifname "gateway*" tcp flags & (syn | ack) == syn counter name strays
    }}
}}
"""


class HostedCluster:
    """Nothing translates yet, so every probe fails."""

    def __init__(self, lab: Lab, tunnel: type[Tunnel] | None = Tunnel) -> None:
        if reason := why_no_kubelet():
            raise LabError(reason)
        self.lab = lab
        self.seed = Seed(lab)
        self.control_plane, self.api = self.seed.control_plane, self.seed.api
        self._make_network()
        if tunnel:
            self.tunnel = tunnel(self.control_plane, self.gateway)
            self.tunnel.create()
        self.flags: list[Argument] = [
            "--kubeconfig",
            self.api.kubeconfig(),
            "--node-access-network",
            ACCESS_V4,
        ]
        role, *_ = yaml.safe_load_all((MANIFESTS / "components/service-checks/rbac.yaml").read_text())
        self._doctors_kubeconfig = self.api.kubeconfig("doctor", [*READ_NODES, *role["rules"]])
        self.control_plane.spawn(
            find("kube-controller-manager"),
            f"--kubeconfig={self.api.admin_kubeconfig}",
            "--controllers=endpoint,endpointslice",
            "--leader-elect=false",
            "--secure-port=0",
        )
        self.kubelet = Kubelet(lab, self.node, self.api, self.node.name, NODE)
        self.kube_proxy = start_kube_proxy(lab, self.node, self.api)
        self._run_workloads()

    # The product

    @contextmanager
    def product(self, *args: Argument) -> Iterator[tuple[Sidecar, Sidecar]]:
        """Runs it at both ends for the block, with `flags` and these, and then removes all that it wrote."""
        sidecar = self.control_plane.sidecar(*self.flags, *args)
        gateway = self.gateway.sidecar(*self.flags, *args, "--role", "gateway")
        try:
            yield sidecar.wait_ready(), gateway.wait_ready()
        finally:
            # The API server goes on dialling for a request that gave up, and would pool what it gets.
            ports = " or ".join(f"dport = :{port}" for port in (443, web.HTTP_PORT, web.HTTPS_PORT))
            self.control_plane.run("ss", "--kill", "--tcp", ports)
            for end in (sidecar, gateway):
                end.kill()
                end.host.kubeletdnat("cleanup")

    # What works

    def works(self, probe: str, timeout: float = 3) -> bool:
        """Whether one of the `PROBES` succeeds now, through the API server and on a new connection."""
        return probes.works(self.api, probe, timeout)

    def working(self, timeout: float = 3) -> set[str]:
        """Tries all the `PROBES` at once."""
        with ThreadPoolExecutor(len(PROBES)) as threads:
            results = threads.map(lambda probe: self.works(probe, timeout), PROBES)
        return {probe for probe, result in zip(PROBES, results, strict=True) if result}

    def doctor(self, *args: Argument, host: Host | None = None) -> Object:
        """Its JSON, in the control-plane pod by default, with the running product's flags and more rights."""
        options = ["--kubeconfig", self._doctors_kubeconfig, "--output", "json"]
        result = (host or self.control_plane).kubeletdnat("doctor", *args, *options, check=False)
        return json.loads(result.stdout)

    def strays(self) -> int:
        """How many SYNs have left the gateway for anything but pods, Services, nodes and the API server."""
        return int(re.search(r"packets (\d+)", self.node.nft("list counter ip lab strays\n"))[1])

    # Changing it

    def set_aggregator_routing(self, on: bool) -> None:
        """With it the API server dials a Service's pod, and not its ClusterIP. A change is a restart."""
        if on != (_AGGREGATOR_ROUTING in self.api.flags):
            (self.api.flags.append if on else self.api.flags.remove)(_AGGREGATOR_ROUTING)
            self.api.restart()

    def set_strict_rp_filter(self, on: bool) -> None:
        for host in (self.seed.node, self.control_plane, self.gateway, self.node):
            host.sysctl("net.ipv4.conf.all.rp_filter", int(on))

    def add_service(self, name: str, pod: str = BACKEND, address: str = "", port: int = 80) -> str:
        """A Service, whose ClusterIP works in the hosted cluster on return. `port` is HTTP, and 443 HTTPS."""
        address = self._create_service(name, pod, address, port)
        self._wait_for_service(address, port, pod)
        return address

    def add_endpoints(self, name: str, address: str, port: int, external_ips: Sequence[str] = ()) -> None:
        """A Service with no selector, and an EndpointSlice that leads anywhere."""
        spec = {"ports": [{"port": port}], "externalIPs": external_ips}
        self.api.request("POST", _SERVICES, {"metadata": {"name": name}, "spec": spec})
        endpoints = {
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}},
            "addressType": "IPv4",
            "endpoints": [{"addresses": [address]}],
            "ports": [{"port": port}],
        }
        self.api.apply("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices", endpoints)

    def delete_service(self, name: str) -> None:
        self.api.request("DELETE", f"{_SERVICES}/{name}")

    def set_selector(self, path: str | None) -> None:
        """Restarts the API server with that --egress-selector-config-file, or with none."""
        flags = [flag for flag in self.api.flags if not flag.startswith(_SELECTOR)]
        self.api.flags = [*flags, f"{_SELECTOR}={path}"] if path else flags
        self.api.restart()

    def open_udp_port(self) -> str:
        """For WireGuard, in place of the tunnel. Returns the control plane's endpoint."""
        seed, node = self.seed.node, self.node
        link((seed, "wan", [_BALANCER]), (node, "wan", [_NAT]))
        seed.ip(f"route add {_NAT} dev wan")
        node.ip(f"route add {_BALANCER} dev wan")
        seed.nft(f'add rule ip lab services iifname "wan" udp dport 7838 dnat to {CONTROL_PLANE_POD}\n')
        node.nft('add rule ip lab leaving oifname "wan" masquerade\n')
        return f"{_BALANCER}:7838"

    def add_pod(self, name: str, address: str) -> Host:
        """A host behind the node, where a pod would be. Kubernetes does not know of it."""
        pod = self.lab.host(name)
        link((self.node, name, []), (pod, "eth0", [address]))
        self.node.ip(f"route add {address} dev {name}")
        pod.ip("route add default dev eth0")
        return pod

    # Building it

    def _make_network(self) -> None:
        self.node, self.outsider = self.lab.host("worker"), self.lab.host("outsider")
        link((self.node, "eth0", [f"{NODE}/24"]), (self.outsider, "eth0", [OUTSIDER]))
        self.node.ip(f"route add {OUTSIDER} dev eth0")
        self.outsider.ip(f"route add {NODE} dev eth0")
        self.lab.listeners(self.outsider, "outsider")
        self.node.forward()
        self.node.nft(_NODE_RULES)
        self.api.connect(self.node)
        self.gateway = self.add_pod("gateway", GATEWAY_POD)

    def _run_workloads(self) -> None:
        services = {probe: pod for probe, pod in PROBES.items() if probe != "pod-proxy"}
        self.cluster_ips = {name: self._create_service(name, pod) for name, pod in services.items()}
        identity = self.api.authority.issue("web", hosts=[f"{name}.default.svc" for name in services])
        with ThreadPoolExecutor() as threads:
            starting = [
                threads.submit(self.kubelet.run_pod, name, web.pod(name, identity, host_network=on_host))
                for name, on_host in ((BACKEND, False), (HOST_BACKEND, True))
            ]
            probes.register(self.api)
        self.backend, self.host_backend = (pod.result() for pod in starting)
        assert self.backend.address == SHARED_POD
        for name, pod in services.items():
            self._wait_for_service(self.cluster_ips[name], 80, pod)

    def _create_service(self, name: str, pod: str, address: str = "", port: int = 80) -> str:
        ports = [
            {"name": "http", "port": port, "targetPort": web.HTTP_PORT},
            {"name": "https", "port": 443, "targetPort": web.HTTPS_PORT},
        ]
        spec = {"selector": {"app": pod}, "clusterIP": address, "ports": ports[: 1 if port == 443 else 2]}
        service = {"metadata": {"name": name}, "spec": spec}
        return self.api.request("POST", _SERVICES, service)["spec"]["clusterIP"]

    def _wait_for_service(self, address: str, port: int, pod: str) -> None:
        self.kube_proxy.wait_until(
            lambda: web.who_serves(self.gateway, address, port, timeout=0.2) == pod, 120
        )
