"""What a control plane says of gateways that are missing, broken or at a webhook's mercy."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
import yaml

from tests.integration.test_doctor_gateways import doctor, document
from tests.lab import ApiServer, Lab, eventually
from tests.lab.client import ApiError
from tests.lab.gateways import Gateways
from tests.lab.manifests import MANIFESTS
from tests.lab.mesh import INTERFACE, RIGHTS
from tests.lab.release import OLD
from tests.lab.webhooks import ADMISSION, VALIDATING

DIAGNOSIS_PORT = 7838
NAME_LABEL = "kubernetes.io/metadata.name"
OURS = "/api/v1/namespaces/kube-system"


def rights_of(component):
    things = yaml.safe_load_all((MANIFESTS / f"components/{component}/rbac.yaml").read_text())
    return [rule for thing in things for rule in thing.get("rules", ())]


def test_missing_gateways_are_one_fault_and_none_until_there_is_a_node(lab, api):
    world = Gateways(lab, api)
    replica = world.add_replica()
    world.kubeconfig("control-plane")
    api.grant("mesh-control-plane", RIGHTS["control-plane"] + rights_of("events"))
    api.request("DELETE", "/api/v1/namespaces/default/events")
    sidecar = replica.start("--probe-period", "1s", "--events").wait_ready()

    def complaints():
        return [record for record in sidecar.logs() if record["level"].lower() in ("warning", "error")]

    def events():
        return api.request("GET", "/api/v1/namespaces/default/events")["items"]

    eventually(lambda: sidecar.metrics()["kubeletdnat_path_up"], equals=1)
    assert (doctor(replica).status, sidecar.metrics()["kubeletdnat_gateway_unreached"]) == (0, 0)
    assert (complaints(), "No gateway" in replica.command("status")) == ([], False)

    for number in range(3):
        api.add_node(f"node-{number}", f"10.1.1.{number + 1}", ready=bool(number))
    found = doctor(replica).blames("gateways", "no gateway has a Lease", "--role gateway")
    status = replica.command("status")
    assert "No gateway reaches this replica: no gateway has a Lease" in status
    (event,) = eventually(events, 30)
    assert (event["reason"], event["involvedObject"]["kind"]) == ("NodeAccessNoGateway", "Namespace")
    eventually(lambda: len(sidecar.logs(msg="no gateway reaches us")), 12, equals=1)
    metrics = sidecar.metrics()
    assert (metrics["kubeletdnat_gateway_unreached"], metrics.value("kubeletdnat_nodes", state="no-key")) == (
        1,
        0,
    )
    said = f"{found} {status} {event['message']} {[record['msg'] for record in sidecar.logs()]}"
    assert [word for word in ("mesh", "no-key", "--role node") if word in said] == []
    assert "mesh" not in replica.host.kubeletdnat("run", "--help").stdout


class TestAFaultInTheGateway:
    @pytest.fixture(scope="class")
    @classmethod
    def world(cls, shared_api):
        shared_api.reset()
        with Lab() as lab:
            world = Gateways.of(lab, shared_api, gateways=1)
            world.start()
            yield world

    def test_the_replica_shows_the_gateways_first_broken_step(self, world):
        (replica,), (gateway,), (worker,) = world.replicas, world.gateways, world.workers
        gateway.filter("forward", "tcp dport 10250 drop")
        assert replica.host.ask(worker.address, timeout=0.3) is None
        with ThreadPoolExecutor() as threads:
            both = list(threads.map(partial(doctor, replica), (worker.name, f"{worker.pod_address}:10250")))
        gateway.host.nft("delete table ip lab\n")
        for found in both:
            found.blames("connect", "no answer", "broken at foreign-rules")
            assert "forward_rules" in found.steps["connect"]["remedy"]
            assert "exec" not in found.steps["connect"]["remedy"]

    def test_only_a_plain_target_by_the_tunnel_is_answered_also_on_a_new_interface(self, world):
        (replica,), (gateway,), (worker,) = world.replicas, world.gateways, world.workers
        (address,) = gateway.tunnel_addresses()

        def ask(request):
            with replica.host.dial(address, DIAGNOSIS_PORT, 30) as connection:
                connection.sendall(request)
                connection.shutdown(socket.SHUT_WR)
                return b"".join(iter(lambda: connection.recv(65536), b""))

        for request in (
            b"--help\n",
            b"worker --role=node\n",
            b"service/a/b\n",
            b"worker",
            b"a" * 300 + b"\n",
        ):
            assert ask(request) == b""
        worker.host.ip(f"route add {address} via {gateway.address}")
        for outside in (gateway.address, address):
            with pytest.raises(ConnectionRefusedError):
                worker.host.dial(outside, DIAGNOSIS_PORT)

        gateway.host.ip(f"link delete dev {INTERFACE}")
        eventually(world.unreached, 60, equals=[])

        def diagnosed():
            try:
                return json.loads(ask(b"worker\n"))["node"]
            except ConnectionRefusedError:
                return None

        eventually(diagnosed, equals="worker")

    def test_a_silent_gateway_is_known_by_what_it_announced(self, world):
        (replica,), (gateway,) = world.replicas, world.gateways
        name = world.gateway_leases()[gateway.key]["metadata"]["name"]
        notes = {"kubeletdnat.io/trouble": "no \x1b[2Jtun device", "kubeletdnat.io/hears": None}
        with gateway.agent.paused():
            gateway.set_cable("down")
            path = f"/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/{name}"
            world.api.request("PATCH", path, {"metadata": {"annotations": notes}})
            told = 'hears no replica, and that it has trouble: "no  [2Jtun device"'
            doctor(replica).blames("gateways", "no gateway answers any more", told)
            assert document(replica)["gateways"][0]["trouble"] == "no  [2Jtun device"


def test_a_released_gateway_is_said_to_give_no_diagnosis(lab, api):
    world = Gateways.of(lab, api, gateways=1)
    (replica,), (gateway,) = world.replicas, world.gateways
    gateway.host.version = OLD
    world.start()
    gateway.filter("forward", "tcp dport 10250 reject with tcp reset")
    found = doctor(replica).blames("connect", "refuses", "runs version 0.1, which gives no diagnosis")
    assert "crictl exec" in found.steps["connect"]["remedy"]


def selector(key, operator, *values):
    return {"matchExpressions": [{"key": key, "operator": operator, "values": values}]}


def on(resource, **more):
    rule = {"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": [resource]}
    return {"rules": [rule | more]}


# Those that the API server asks about a new gateway, and those that it does not.
BLOCKING = {
    "pods": on("pods"),
    "pods-and-below": on("pods/*", scope="Namespaced"),
    "binding": on("pods/binding"),
    "token": on("serviceaccounts/token"),
    "by-namespace": on("*") | {"namespaceSelector": {"matchLabels": {"policed": "yes"}}},
    "by-label": on("pods") | {"objectSelector": selector("app", "In", "gateway")},
    "binding-has-no-label": on("*/*") | {"objectSelector": selector("app", "DoesNotExist")},
}
HARMLESS = {
    "open": on("pods") | {"failurePolicy": "Ignore"},
    "updates": on("pods", operations=["UPDATE"]),
    "exec": on("pods/exec"),
    "other-group": on("*", apiGroups=["apps"]),
    "cluster-wide": on("*/*", scope="Cluster"),
    "left-out": on("*/*") | {"namespaceSelector": selector(NAME_LABEL, "NotIn", "kube-system")},
    "opted-out": on("pods") | {"objectSelector": selector("app", "NotIn", "gateway")},
    "opt-in": on("pods") | {"namespaceSelector": selector("inject", "Exists")},
}
IN_THE_SEED = on("pods") | {"clientConfig": {"url": "https://127.0.0.1:9"}}
CONDITIONAL = on("pods") | {"matchConditions": [{"name": "any", "expression": "true"}]}


@contextmanager
def webhooks(api, shapes):
    common = {"admissionReviewVersions": ["v1"], "sideEffects": "None", "timeoutSeconds": 1}
    common["clientConfig"] = {"service": {"namespace": "default", "name": "policy", "port": 10250}}
    hooks = [common | shape | {"name": f"{name}.lab.example"} for name, shape in shapes.items()]
    api.request("POST", f"{ADMISSION}/{VALIDATING}", {"metadata": {"name": "shapes"}, "webhooks": hooks})
    try:
        yield
    finally:
        api.request("DELETE", f"{ADMISSION}/{VALIDATING}/shapes")


def test_a_webhook_that_could_keep_new_gateways_from_starting_is_named_beforehand(lab):
    api = ApiServer(lab.host("api"))
    world = Gateways.of(lab, api, gateways=1)
    (replica,), (gateway,), (worker,) = world.replicas, world.gateways, world.workers
    spec = {"clusterIP": world.services(worker)[0], "ports": [{"port": 10250}]}
    api.request("POST", "/api/v1/namespaces/default/services", {"metadata": {"name": "policy"}, "spec": spec})
    api.request("PATCH", OURS, {"metadata": {"labels": {"policed": "yes"}}})
    api.request("POST", f"{OURS}/serviceaccounts", {"metadata": {"name": "gateway"}})
    pod = {"metadata": {"name": gateway.name, "labels": {"app": "gateway"}}}
    pod["spec"] = {"containers": [{"name": "kubeletdnat", "image": "kubeletdnat"}]}
    api.request("POST", f"{OURS}/pods", pod)
    world.kubeconfig("control-plane")
    api.grant("mesh-control-plane", RIGHTS["control-plane"] + rights_of("service-checks"))
    _, sidecar = world.start("--probe-period", "1s")

    def refusals():
        """What the API server says of a new gateway. It cannot reach the webhooks."""
        said = ""
        for path, body in (
            ("pods", pod | {"metadata": pod["metadata"] | {"name": "new"}}),
            (
                f"pods/{gateway.name}/binding",
                {"metadata": {"name": gateway.name}, "target": {"name": "worker"}},
            ),
            ("serviceaccounts/gateway/token", {"spec": {}}),
        ):
            try:
                api.request("POST", f"{OURS}/{path}?dryRun=All", body)
            except ApiError as error:
                said += str(error)
        return said

    def counts():
        metrics = sidecar.metrics()
        return [
            metrics.value("kubeletdnat_blocking_webhooks", match=each) for each in ("certain", "possible")
        ]

    with webhooks(api, HARMLESS | {"conditional": CONDITIONAL, "seed": IN_THE_SEED} | BLOCKING):
        found = doctor(replica)
        found.warns("webhooks", "pods.lab.example fails closed, is reached by the gateways, and judges pods")
        assert "values: [kube-system]" in found.steps["webhooks"]["remedy"]
        eventually(counts, equals=[len(BLOCKING), 1])
        logged = sidecar.logs(msg="a webhook could keep new gateways from starting")
        assert sorted(each["webhook"].partition(".")[0] for each in logged) == sorted(
            [*BLOCKING, "conditional"]
        )
    with webhooks(api, HARMLESS):
        eventually(counts, equals=[0, 0])
        assert (refusals(), doctor(replica).steps["webhooks"]["state"]) == ("", "ok")
    for name, shape in BLOCKING.items():
        with webhooks(api, {name: shape}):
            eventually(lambda one=name: f'"{one}.lab.example"' in refusals().replace("\\", ""))
