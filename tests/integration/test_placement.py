"""Where gateways run, with a real scheduler and controllers. A thread plays the kubelets.

Each test takes the chart's gateways with the sidecar's narrow token, or those that the sidecar installs.
"""

import threading
from contextlib import suppress

import pytest

from tests.lab import ACCESS_V4, ApiError, ApiServer, Lab, consistently, eventually, find, node
from tests.lab.gateways import Gateways
from tests.lab.manifests import MANIFESTS
from tests.lab.single_node import start_controllers

READY = {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}


class Cluster:
    def __init__(self, lab, is_installed):
        self.api = api = ApiServer(lab.host("api"))
        start_controllers(api.host, api, "garbagecollector,nodelifecycle", "--node-monitor-grace-period=1h")
        self._stop = threading.Event()
        (kubelets := threading.Thread(target=self._be_the_kubelets, daemon=True)).start()
        lab.defer(lambda: (self._stop.set(), kubelets.join(60)))
        flags = ["--kubeconfig", api.admin_kubeconfig, "--install-gateways=any"]
        if not is_installed:
            self.helm("install", "--create-namespace")
            flags = ["--kubeconfig", api.kubeconfig_for(api.authority.issue("kubeletdnat"))]
            flags += ["--wireguard", "--member-namespace=kubeletdnat", "--node-access-network", ACCESS_V4]
            flags += ["--remote-network=private"]
        api.connect(host := lab.host("replica"))
        self.sidecar = host.sidecar(*flags, "--endpoint=192.0.2.2", "--resync-period=1s").wait_ready()

    def helm(self, verb, *more):
        where = [f"--kubeconfig={self.api.admin_kubeconfig}", "--namespace=kubeletdnat"]
        release = ["kubeletdnat", MANIFESTS / "chart"]
        self.api.host.run(find("helm"), verb, *release, *where, "--wait", "--timeout=50s", *more)

    def join(self, name, *taints):
        labels = {"kubernetes.io/hostname": name}
        thing = node(name, f"10.1.1.{len(self.api.list_nodes()) + 1}", labels=labels)
        thing["spec"]["taints"] = [{"key": key, "value": "yes", "effect": "NoExecute"} for key in taints]
        self.api.add_nodes([thing], connections=1)

    def drain(self, name):
        self.api.kubectl("drain", name, "--timeout=50s")

    def places(self):
        pods = self.api.request("GET", "/api/v1/pods")["items"]
        return sorted(pod["spec"].get("nodeName", "") for pod in pods)

    def _be_the_kubelets(self):
        while not self._stop.wait(0.2):
            for pod in self.api.request("GET", "/api/v1/pods")["items"]:
                path = "/api/v1/namespaces/{namespace}/pods/{name}".format(**pod["metadata"])
                with suppress(ApiError):
                    if "deletionTimestamp" in pod["metadata"]:
                        self.api.request("DELETE", f"{path}?gracePeriodSeconds=0")
                    elif "nodeName" in pod["spec"] and pod["status"]["phase"] != "Running":
                        self.api.request("PATCH", f"{path}/status", READY)


@pytest.fixture(scope="module", params=["chart", "installed"])
def cluster(request):
    with Lab() as lab:
        yield Cluster(lab, request.param == "installed")


def test_with_no_node_it_installs_and_no_metric_would_page(cluster):
    eventually(cluster.places, 30, equals=["", ""])
    metrics = cluster.sidecar.metrics()
    assert (metrics["kubeletdnat_gateway_unreached"], metrics["kubeletdnat_failures_total"]) == (0, 0)


def test_gateways_run_where_every_node_is_tainted(cluster):
    cluster.join("first", "dedicated")
    eventually(cluster.places, 30, equals=["first", "first"])


def test_gateways_part_when_a_second_node_joins(cluster):
    cluster.join("second", "dedicated")
    eventually(cluster.places, 30, equals=["first", "second"])
    consistently(lambda: cluster.places() == ["first", "second"], 1.5)


def test_a_node_with_a_gateway_and_then_the_last_node_are_drained_with_no_flag(cluster):
    cluster.drain("first")
    eventually(cluster.places, 30, equals=["second", "second"])
    cluster.drain("second")
    eventually(cluster.places, 30, equals=["", ""])
    consistently(lambda: cluster.places() == ["", ""], 1.5)
    assert "forbidden" not in cluster.sidecar.process.output()


def test_a_gateway_in_its_nodes_own_network_reaches_that_kubelet_and_the_others(lab, api):
    """That is what `hostNetwork` gives, before any CNI works."""
    world = Gateways.of(lab, api, gateways=0)
    workers, (replica,) = [*world.workers, world.add_worker("other")], world.replicas
    workers[0].host.forward(on=False)
    workers[0].host.sh("mount -n --bind -o ro /proc/sys /proc/sys")
    workers[0].host.sidecar(*world.flags("gateway"))
    replica.start()
    for worker in workers:
        eventually(lambda one=worker: replica.host.ask(one.address), 60, equals=worker.name)
