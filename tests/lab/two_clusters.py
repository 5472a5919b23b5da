"""What a new user has: a seed, a control plane for a pod of it, and a node behind NAT. Nothing of ours runs.

workstation --- internet --- seed (the control plane's pod, balancers)
                    +------- worker (NAT, the webhook's pod)
"""

import http.client
import json
import re
import shutil
import sys
import threading
from contextlib import closing, suppress
from pathlib import Path

import yaml

from .apiserver import ApiServer
from .host import Host
from .hosted import probes, web
from .hosted.kube_proxy import start_kube_proxy
from .image import Images
from .kubelet import Kubelet
from .lab import Lab
from .links import Switch
from .nodes import Object
from .programs import CHECKOUT
from .single_node import ETCD_FOR_PODS, KubeletForLimits, SingleNode, start_controllers
from .waiting import eventually

SEED_NAMESPACE = "hosted-cluster"
BOTH = {"exec", "webhook"}
# Two names for the one built image.
OLD, NEW = (f"registry.example/kubeletdnat:{tag}" for tag in ("0.2.0", "0.3.0"))
_NODE, _ROUTER, SEED = "10.1.0.11", "198.51.100.1", "198.51.100.2"
_NO_WAY_IN = """
table ip lab {
    chain leaving { type nat hook postrouting priority srcnat; oifname "eth0" masquerade; }
    chain arriving { type filter hook prerouting priority filter; iifname "eth0" ct state new drop; }
}
"""


def pods(api: ApiServer, namespace: str) -> list[Object]:
    """But for those that are leaving."""
    found = api.request("GET", f"/api/v1/namespaces/{namespace}/pods")["items"]
    return [pod for pod in found if "deletionTimestamp" not in pod["metadata"]]


class _InAPod(ApiServer):
    """Only the client. The seed's kubelet runs the server."""

    keeps_connections = False  # or we would go on asking a pod that has been replaced

    def _set_up(self) -> None:
        pass


class TwoClusters:
    """Both use 10.244.0.0/24 for pods and 10.96.0.0/24 for Services, and each has a real kube-proxy."""

    def __init__(self, lab: Lab, images: Images, beside: "TwoClusters | None" = None) -> None:
        """A tenant `beside` another shares only its seed."""
        self._lab, self._images, number = lab, images, 10 if beside else 0
        self.namespace, self._address = (
            "another-cluster" if beside else SEED_NAMESPACE,
            f"192.0.2.{number + 1}",
        )
        if beside:
            self.seed, self.internet, self._switch = beside.seed, beside.internet, beside._switch
        else:
            self._make_seed()
        self.node, self.workstation = map(lab.host, ("worker", "workstation"))
        self._plug(self.node, f"198.51.100.{number + 3}")
        self._plug(self.workstation, f"198.51.100.{number + 4}")
        self.node.ip(f"address add {_NODE} dev lo")
        self.node.forward()
        self.node.nft(_NO_WAY_IN)
        self.seed.api.connect(self.workstation)
        self.api = _InAPod(self.workstation, address=self._address, etcd=self.seed.api.etcd)
        self._furnish_workstation()
        self._add_secrets()

    def start_control_plane(self) -> None:
        """With nothing of ours."""
        self.seed.apply(self.workstation.directory / "control-plane")
        self.seed.pod(self.namespace, "apiserver")

    def join_node(self) -> None:
        """Starts the hosted cluster's controllers, and its first node with a webhook's pod."""
        eventually(self.api.ready, 60)
        tokens = (
            f"--service-account-private-key-file={self._pki['sa.key']}",
            f"--root-ca-file={self.api.authority.certificate}",
        )
        controllers = "endpointslice,garbagecollector,namespace,serviceaccount-token"
        start_controllers(self.workstation, self.api, controllers, *tokens)
        start_kube_proxy(self._lab, self.node, self.api)
        self.kubelet: Kubelet = KubeletForLimits(self._lab, self.node, self.api, self.node.name, _NODE)
        self.kubelet.import_image(self._images.product, OLD, NEW)
        self._start_webhook()

    def follow(self, page: str, *headings: str) -> str:
        """Runs the `sh` blocks of a page of the manual in one shell: all, or those under these headings."""
        text = (CHECKOUT / "docs" / page).read_text()
        sections = dict(re.findall(r"^##+ (.*?)\n(.*?)(?=^##+ |\Z)", text, re.MULTILINE | re.DOTALL))
        chosen = "".join(sections[heading] for heading in headings or sections)
        blocks = re.findall(r"^```sh\n(.*?)^```", chosen, re.MULTILINE | re.DOTALL)
        assert blocks, f"{page} has no commands under {headings}"
        script = "".join(blocks).replace(SEED_NAMESPACE, self.namespace)
        return self.workstation.run("bash", "-euxo", "pipefail", "-c", script, timeout=420).stdout

    def what_works(self) -> set[str]:
        """Each makes the API server dial afresh."""
        said = self.api.kubectl("exec", probes.BACKEND, "--", "hostname", check=False)
        works = {
            "exec": said.stdout.strip() == probes.BACKEND,
            "webhook": probes.works(self.api, "webhook", 10),
        }
        return {name for name in works if works[name]}

    def our_images(self) -> list[str]:
        every = pods(self.api, "kubeletdnat") + pods(self.api, "kube-system")
        specs = [pod["spec"] for pod in every + pods(self.seed.api, self.namespace)]
        containers = [each for spec in specs for each in spec["containers"] + spec.get("initContainers", [])]
        return [each["image"] for each in containers if each["name"] == "kubeletdnat"]

    def connection_to(self, pod: Object) -> http.client.HTTPConnection:
        """The administrator's, to the API server in a pod of the seed, whether or not its Service has it."""
        return self.api.connection(30, self.seed.host.dial(pod["status"]["podIP"], self.api.port, 1))

    def readiness_of(self, pod: Object) -> int | None:
        with suppress(OSError, http.client.HTTPException), closing(self.connection_to(pod)) as connection:
            connection.request("GET", "/readyz")
            return connection.getresponse().status
        return None

    def _plug(self, host: Host, address: str) -> None:
        self._switch.plug(host, address)
        # By the router even for a neighbour, so that it sees both directions.
        host.ip(f"route add default via {_ROUTER} dev eth0 onlink")

    def _make_seed(self) -> None:
        lab = self._lab
        self.seed = SingleNode(lab, "endpointslice,garbagecollector,namespace")
        self.internet = lab.host("internet")
        self._switch = Switch(self.internet, f"{_ROUTER}/24")
        self._plug(self.seed.host, SEED)
        self.internet.forward()
        self.internet.ip(f"route add 192.0.2.0/24 via {SEED}")
        # The internet has no route there in any case. A reset saves waiting for that.
        self.seed.host.nft(
            "table ip lab { chain passing { type filter hook forward priority filter; "
            'oifname "eth0" ip daddr 10.0.0.0/8 ct state new meta l4proto tcp reject with tcp reset; }; }\n'
        )
        for interface in ("all", self._switch.name):
            self.internet.sysctl(f"net.ipv4.conf.{interface}.send_redirects", 0)
        start_kube_proxy(lab, self.seed.host, self.seed.api, self.seed.kubelet.name)
        self.seed.kubelet.import_image(self._images.api_server)
        self.seed.kubelet.import_image(self._images.product, OLD, NEW)
        self._stop = threading.Event()
        cloud = threading.Thread(target=self._be_the_cloud, daemon=True)
        cloud.start()
        lab.defer(lambda: (self._stop.set(), cloud.join(60)))

    def _be_the_cloud(self) -> None:
        """Gives each balancer the address that it asks for, and the VPN's Service its name in DNS."""
        api, served = self.seed.api, set()
        while not self._stop.wait(0.5):
            for service in api.request("GET", "/api/v1/services")["items"]:
                name, uid, spec = service["metadata"]["name"], service["metadata"]["uid"], service["spec"]
                if uid in served or "loadBalancerIP" not in spec:
                    continue
                served.add(uid)
                status = {"loadBalancer": {"ingress": [{"ip": spec["loadBalancerIP"]}]}}
                path = f"/api/v1/namespaces/{service['metadata']['namespace']}/services/{name}"
                api.request("PATCH", f"{path}/status", {"status": status})
                if name == "kubeletdnat-vpn":
                    server = Path(web.__file__).with_name("dns_server.py")
                    known = f"{name}.{self.namespace}.svc.cluster.local"
                    self.seed.host.spawn(sys.executable, "-I", server, known, spec["clusterIP"], name="dns")

    def _furnish_workstation(self) -> None:
        """With a clone, two contexts, and the user's own kustomization."""
        home = self.workstation.directory
        for folder in ("manifests", "scripts"):
            shutil.copytree(CHECKOUT / folder, home / folder)
        merged: Object = {"apiVersion": "v1", "kind": "Config", "clusters": [], "users": [], "contexts": []}
        for name, api in (("seed", self.seed.api), ("hosted", self.api)):
            config = json.loads(api.admin_kubeconfig.read_text().replace('"lab"', f'"{name}"'))
            for key in ("clusters", "users", "contexts"):
                merged[key] += config[key]
        (home / ".kube").mkdir()
        (home / ".kube/config").write_text(json.dumps(merged))

        def add(kind: str, path: str, value: str) -> Object:
            return {
                "target": {"kind": kind},
                "patch": json.dumps([{"op": "add", "path": path, "value": value}]),
            }

        settings = [
            f"ADVERTISE_ADDRESS={self._address}",
            f"ETCD_SERVERS={ETCD_FOR_PODS}",
            "SERVICE_CIDR=10.96.0.0/24",
            "GOGC=400",
            "GOMAXPROCS=1",
        ]
        command = "/spec/template/spec/containers/0/command/-"
        own = {
            "namespace": self.namespace,
            "resources": ["../manifests/bases/apiserver"],
            "images": [{"name": "kube-apiserver", "newName": "localhost/kube-apiserver", "newTag": "lab"}],
            "configMapGenerator": [{"name": "apiserver", "literals": settings}],
            "patches": [
                add("Service", "/spec/loadBalancerIP", self._address),
                add("Deployment", command, f"--etcd-prefix=/{self.namespace}"),
                # No controller here would remove that taint.
                add("Deployment", command, "--disable-admission-plugins=TaintNodesByCondition"),
            ],
        }
        (home / "control-plane").mkdir()
        (home / "control-plane/kustomization.yaml").write_text(yaml.safe_dump(own))

    def _add_secrets(self) -> None:
        # As kubeadm's does, the certificate leaves out 127.0.0.1.
        self._pki = self.api.authority.api_server_files(
            [self._address, "10.96.0.1", "kubernetes.default.svc"]
        )
        self.seed.add_secret(self.namespace, "apiserver-pki", self._pki)
        self.seed.add_secret(self.namespace, "admin-kubeconfig", {"kubeconfig": self.api.admin_kubeconfig})

    def _start_webhook(self) -> None:
        services = ("webhook", "aggregated-api")
        identity = self.api.authority.issue("web", hosts=[f"{name}.default.svc" for name in services])
        self.kubelet.run_pod(probes.BACKEND, web.pod(probes.BACKEND, identity))
        spec = {"selector": {"app": probes.BACKEND}, "ports": [{"port": 443, "targetPort": web.HTTPS_PORT}]}
        for name in services:
            service = {"metadata": {"name": name}, "spec": spec}
            self.api.request("POST", "/api/v1/namespaces/default/services", service)
        probes.register_webhook(self.api, "webhook")
