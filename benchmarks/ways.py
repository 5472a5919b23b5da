"""One API server for each way from a seed to one node's web server, all in one lab."""

import itertools
import json
from pathlib import Path
from typing import NamedTuple

from benchmarks.meters import first_child
from tests.lab import ACCESS_V4, ApiServer, Lab
from tests.lab.addresses import API_SERVER
from tests.lab.etcd import Etcd
from tests.lab.gateways import Gateways
from tests.lab.mesh import Machine, Segment
from tests.lab.shipped_vpn import ShippedVpn

PORT = 8080
LARGE = 64 << 20  # far more than all the buffers on any way
_AGENT_PORT = 8132


class Way(NamedTuple):
    api: ApiServer
    # The processes that it adds to the control-plane pod, and to the gateway's or the agent's.
    near: tuple[int, ...] = ()
    far: tuple[int, ...] = ()


class _SharedEtcd(Etcd):
    url, listen_url = f"http://{API_SERVER}:2379", "http://0.0.0.0:2379"


class Ways:
    """Each crosses the same two NAT routers."""

    def __init__(self, lab: Lab) -> None:
        store = lab.host("api")
        api = ApiServer(store, etcd=_SharedEtcd(store, store.directory))
        self._world = world = Gateways.of(lab, api, gateways=2)
        self._numbers = itertools.count(90)
        self._seed, self._node = world.seed.switch.host, world.workers[0]
        folder = self._node.host.directory
        (folder / "small").write_text("hello\n")
        with (folder / "large").open("wb") as large:
            large.truncate(LARGE)
        self._node.host.spawn("busybox", "httpd", "-f", "-p", PORT, "-h", folder)

    def no_tunnel(self) -> Way:
        pod, world = self._machine("plain", self._world.seed), self._world
        self._seed.ip(f"route add {self._node.address} via {world.cluster.outside}")
        # So that no other way can fall back on this one.
        self._seed.nft(
            f"add rule ip lab_nat passing ip daddr {self._node.address} ip saddr != {pod.address} drop\n"
        )
        world.router.nft(f"insert rule ip lab_nat passing ip daddr {self._node.address} accept\n")
        return Way(self._api_server(pod))

    def wireguard(self) -> Way:
        world = self._world
        world.start("--extra-port", PORT)
        (replica,) = world.replicas
        ends = (replica.agent.pid, world.in_use_by(replica).agent.pid)
        return Way(self._api_server(replica), *((pid, first_child(pid)) for pid in ends))

    def openvpn(self) -> Way:
        world = self._world
        pod, server = self._machine("vpn-pod", world.seed), self._machine("vpn-server", world.seed)
        gateway = self._machine("vpn-gateway", world.cluster)
        self._open_port(1194, server)
        vpn = ShippedVpn(server.host, server.address, world.seed.outside)
        flags = ["--kubeconfig", world.api.kubeconfig(), "--node-access-network", ACCESS_V4]
        near = (
            vpn.connect_control_plane(pod.host),
            pod.host.sidecar(*flags, "--extra-port", PORT).wait_ready(),
        )
        far = vpn.connect_gateway(gateway.host), gateway.host.sidecar(*flags, "--role=gateway").wait_ready()
        return Way(self._api_server(pod), *(tuple(each.pid for each in end) for end in (near, far)))

    def konnectivity(self, folder: Path) -> Way:
        """In gRPC mode over a Unix socket, with its default settings."""
        world, authority = self._world, self._world.api.authority
        pod, far = self._machine("proxy-pod", world.seed), self._machine("proxy-agent", world.cluster)
        self._open_port(_AGENT_PORT, pod)
        socket = "/run/konnectivity.sock"
        serving, client = authority.issue("proxy", hosts=[world.seed.outside]), authority.issue("agent")
        server = pod.host.spawn(
            folder / "proxy-server",
            *(f"--uds-name={socket}", "--mode=grpc", "--server-port=0", f"--agent-port={_AGENT_PORT}"),
            *(f"--cluster-cert={serving.certificate}", f"--cluster-key={serving.key}"),
            f"--cluster-ca-cert={authority.certificate}",
        )
        agent = far.host.spawn(
            folder / "proxy-agent",
            *(f"--proxy-server-host={world.seed.outside}", f"--proxy-server-port={_AGENT_PORT}"),
            *(f"--agent-cert={client.certificate}", f"--agent-key={client.key}"),
            f"--ca-cert={authority.certificate}",
        )
        connection = {"proxyProtocol": "GRPC", "transport": {"uds": {"udsName": socket}}}
        selector = {
            "apiVersion": "apiserver.k8s.io/v1beta1",
            "kind": "EgressSelectorConfiguration",
            "egressSelections": [{"name": "cluster", "connection": connection}],
        }
        (path := pod.host.directory / "egress.json").write_text(json.dumps(selector))
        return Way(
            self._api_server(pod, f"--egress-selector-config-file={path}"), (server.pid,), (agent.pid,)
        )

    def _machine(self, name: str, segment: Segment) -> Machine:
        return Machine(self._world, name, segment, next(self._numbers))

    def _open_port(self, port: int, machine: Machine) -> None:
        self._seed.nft(
            "table ip lab_ports { chain open { type nat hook prerouting priority dstnat; "
            f"ip daddr {self._world.seed.outside} tcp dport {port} dnat to {machine.address}; }}; }}\n"
        )

    def _api_server(self, pod: Machine, *flags: str) -> ApiServer:
        shared = self._world.api
        return ApiServer(pod.host, *flags, address=pod.address, authority=shared.authority, etcd=shared.etcd)
