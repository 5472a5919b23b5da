"""One API server for each way from a seed to one node's web server, all in one lab."""

import itertools
from pathlib import Path
from typing import NamedTuple

from benchmarks.meters import family
from tests.lab import ACCESS_V4, ApiServer, Lab
from tests.lab.addresses import API_SERVER
from tests.lab.egress import SELECTOR
from tests.lab.etcd import Etcd
from tests.lab.gateways import Gateways
from tests.lab.konnectivity import AGENT_PORT, Konnectivity
from tests.lab.mesh import Machine, Segment
from tests.lab.shipped_vpn import ShippedVpn

PLAIN, RULES, SOCKET, RIVAL = (
    "No tunnel",
    "Rules alone, on wireguard-go",
    "The socket, on wireguard-go",
    "Konnectivity",
)
PORT = 8080
LARGE = 64 << 20  # far more than all the buffers on any way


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
        self.world = world = Gateways.of(lab, api, gateways=2)
        self._numbers = itertools.count(90)
        self._seed, self._node = world.seed.switch.host, world.workers[0]
        folder = self._node.host.directory
        (folder / "small").write_text("hello\n")
        with (folder / "large").open("wb") as large:
            large.truncate(LARGE)
        self._node.host.spawn("busybox", "httpd", "-f", "-p", PORT, "-h", folder)

    def no_tunnel(self) -> Way:
        pod, world = self._machine("plain", self.world.seed), self.world
        for address in (self._node.address, *world.services(self._node)):
            self._seed.ip(f"route add {address} via {world.cluster.outside}")
            # So that no other way can fall back on this one.
            self._seed.nft(f"add rule ip lab_nat passing ip daddr {address} ip saddr != {pod.address} drop\n")
            world.router.nft(f"insert rule ip lab_nat passing ct original ip daddr {address} accept\n")
        return Way(self._api_server(pod))

    def wireguard(self) -> tuple[Way, Way]:
        """With rules alone and with the socket. They are two replicas of the same gateways."""
        world = self.world
        plain, self.socket_replica = world.replicas[0], world.add_replica()
        self.socket_replica.use_socket()
        world.start("--extra-port", PORT)
        flags = {plain: [], self.socket_replica: [f"--egress-selector-config-file={SELECTOR}"]}
        rules, socket = (
            Way(
                self._api_server(each, *flags[each]),
                family(each.agent.pid),
                family(world.in_use_by(each).agent.pid),
            )
            for each in flags
        )
        return rules, socket

    def openvpn(self) -> Way:
        world = self.world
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
        world = self.world
        pod, far = self._machine("proxy-pod", world.seed), self._machine("proxy-agent", world.cluster)
        self._open_port(AGENT_PORT, pod)
        proxy = Konnectivity(folder, pod.host, far.host, world.seed.outside, world.api.authority)
        api = self._api_server(pod, f"--egress-selector-config-file={proxy.selector}")
        return Way(api, (proxy.server.pid,), (proxy.agent.pid,))

    def _machine(self, name: str, segment: Segment) -> Machine:
        return Machine(self.world, name, segment, next(self._numbers))

    def _open_port(self, port: int, machine: Machine) -> None:
        self._seed.nft(
            "table ip lab_ports { chain open { type nat hook prerouting priority dstnat; "
            f"ip daddr {self.world.seed.outside} tcp dport {port} dnat to {machine.address}; }}; }}\n"
        )

    def _api_server(self, pod: Machine, *flags: str) -> ApiServer:
        shared = self.world.api
        return ApiServer(pod.host, *flags, address=pod.address, authority=shared.authority, etcd=shared.etcd)
