"""Where the demo plays: on a real cluster, or on listeners where a kubelet cannot run."""

import json

from ..apiserver import ApiServer
from ..egress import SELECTOR, EgressSocket
from ..gateways import Gateways
from ..host import Host
from ..hosted import HostedCluster, addresses, web
from ..hosted.probes import BACKEND
from ..lab import Lab
from .telling import check, say, show

_PODS = "/api/v1/namespaces/default/pods"
_CONFIG_MAP = {
    "apiVersion": "v1",
    "kind": "ConfigMap",
    "metadata": {"name": "hello", "labels": {"probe": "webhook"}},
}


class RealCluster:
    """The lab's hosted cluster, with a second gateway, and one UDP port of the seed as the only way in."""

    def __init__(self, lab: Lab) -> None:
        self._cluster = cluster = HostedCluster(lab, tunnel=None)
        self.control_plane = cluster.control_plane
        self.gateways = [cluster.gateway, cluster.add_pod("gateway-2", "10.244.0.251")]
        self.endpoint, self.kubeconfig = cluster.open_udp_port(), cluster.api.admin_kubeconfig
        # No kubelet has this pod, so its status stays as its owner writes it.
        spec = {"nodeName": "none", "containers": [{"name": "a", "image": "a"}]}
        cluster.api.request("POST", _PODS, {"metadata": {"name": "forged"}, "spec": spec})
        cluster.api.request(
            "PATCH", f"{_PODS}/forged/status", {"status": {"podIP": addresses.ETCD_SERVICE[0]}}
        )

    def use_the_socket(self) -> None:
        say(f"The API server restarts with --egress-selector-config-file={SELECTOR}")
        self._cluster.set_selector(SELECTOR)

    def try_the_seed(self, *, is_open: bool) -> None:
        say(f"The tenant has set a pod's status.podIP to {addresses.ETCD_SERVICE[0]}, the seed's etcd.")
        path = f"{_PODS}/forged:{addresses.ETCD_SERVICE[1]}/proxy/version"
        result = self._cluster.api.kubectl("get", "--raw", path, check=False)
        show(f"kubectl get --raw {path}", said := result.stdout + result.stderr)
        check("etcd answers only without the socket", lambda: "etcdserver" in said, is_open)
        check("the refusal is ours", lambda: " kubeletdnat: " in said, not is_open)
        say(
            "It has read from the seed."
            if is_open
            else "That call went to its own cluster, where nothing answers."
        )

    def describe(self) -> None:
        shared, webhook = addresses.SHARED_POD, self._cluster.cluster_ips["webhook"]
        say(f"Both use {addresses.POD_NETWORK} for pods, and {addresses.SERVICE_NETWORK} for Services.")
        say(
            f"The seed has the API server's etcd at {addresses.ETCD_SERVICE[0]}, and a neighbour at {shared}."
        )
        say(f"The hosted cluster has a real kubelet and kube-proxy. Its pod {BACKEND} is at {shared} too,")
        say(f"and serves an admission webhook at {webhook}.")

    def try_everything(self, *, works: bool) -> None:
        proxy = f"{_PODS}/{BACKEND}:{web.HTTP_PORT}/proxy/"
        for command, success, failure in (
            (f"exec {BACKEND} -- hostname", f"{BACKEND}\n", "connection refused"),
            ("create --filename=- --dry-run=server", f"served by {BACKEND}.", "failed calling webhook"),
            (f"get --raw {proxy}", f'"{BACKEND}"', '"neighbour"'),
        ):
            result = self._cluster.api.kubectl(*command.split(), input=json.dumps(_CONFIG_MAP), check=False)
            show(f"kubectl {command}", said := result.stdout + result.stderr)
            expected = success if works else failure
            check(f"kubectl says {expected!r}", lambda said=said, expected=expected: expected in said)
        say(
            "The seed's etcd and DNS still answer."
            if works
            else "That last answer came from the wrong pod, in the seed."
        )
        check("the seed's services answer", self._cluster.seed.broken, [])

    def reaches_the_kubelet(self) -> bool:
        return _connects(self.control_plane, addresses.NODE)


class Listeners:
    """The lab's WireGuard world, in which a listener answers with its name."""

    def __init__(self, lab: Lab) -> None:
        self._world = world = Gateways.of(lab, ApiServer(lab.host("api")))
        self.control_plane = world.replicas[0].host
        self.gateways = [gateway.host for gateway in world.gateways]
        self.endpoint = world.balancer.endpoint
        self.kubeconfig = world.api.admin_kubeconfig

    def use_the_socket(self) -> None:
        self._world.replicas[0].use_socket()

    def try_the_seed(self, *, is_open: bool) -> None:
        replica = self._world.replicas[0]
        answer = replica.caller.ask("127.0.0.1", timeout=10)
        say(f"A tenant makes it dial 127.0.0.1: {answer or 'nobody'} answers.")
        check("the pod answers only without the socket", lambda: answer == replica.name, is_open)

    def describe(self) -> None:
        say(f"The node has a pod in {addresses.POD_NETWORK}, and a Service in {addresses.SERVICE_NETWORK}.")

    def try_everything(self, *, works: bool) -> None:
        for host, address, name in self._world.paths(self._world.replicas[0]):
            answer = host.ask(address, timeout=10 if works else 0.5)
            say(f"The control plane dials {address}: {answer or 'nobody'} answers.")
            check(f"{address} leads where it should", lambda answer=answer: answer, name if works else None)

    def reaches_the_kubelet(self) -> bool:
        return _connects(self.control_plane, self._world.workers[0].address)


def _connects(host: Host, address: str) -> bool:
    try:
        EgressSocket(host).dial(address, 10250).close()
    except OSError:
        return False
    return True
