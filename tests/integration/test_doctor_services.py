"""Doctor and the probe find Services in a real API server, and dial them. Listeners stand for kube-proxy."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import yaml

from kubeletdnat.cluster.api.client import Client
from kubeletdnat.cluster.services import CONVERSION, KINDS, Reader, Reference
from tests.integration.patient import INTERNAL, Patient
from tests.lab import ACCESS_V4, ApiServer, Lab, Topology, consistently, eventually
from tests.lab.manifests import MANIFESTS
from tests.lab.rbac import READ_NODES

SERVICES, SERVICES6, PODS, PODS6 = "10.96.0.0/24", "fd00:96::/108", "10.244.0.0/16", "fd00:244::/64"
REMOTE = ["--remote-network", f"{SERVICES},{SERVICES6},{PODS},{PODS6}"]
ROLE, *_ = yaml.safe_load_all((MANIFESTS / "components/service-checks/rbac.yaml").read_text())
USED = {
    "validating": "10.96.0.11",
    "mutating": "10.96.0.12",
    "metrics": "10.96.0.13",
    "converter": "10.96.0.14",
}
CORE = "/api/v1/namespaces/default"
ADMISSION = "/apis/admissionregistration.k8s.io/v1"
CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


def add_service(api, name, endpoints, not_ready=(), **spec):
    ports = [{"name": "https", "port": 443}, {"name": "dns", "port": 53, "protocol": "UDP"}]
    api.request("POST", f"{CORE}/services", {"metadata": {"name": name}, "spec": {"ports": ports, **spec}})
    piece = {
        "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}},
        "addressType": "IPv6" if ":" in str(endpoints) else "IPv4",
        "ports": [{"name": "https", "port": 8443}, {"name": "other", "port": 1}],
        "endpoints": [
            {"addresses": [address], "conditions": {"ready": address in endpoints}}
            for address in (*endpoints, *not_ready)
        ],
    }
    api.request("POST", "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices", piece)


def behind(name):
    return {"service": {"namespace": "default", "name": name}}


def add_webhooks(api, kind, name, *configs):
    common = {"admissionReviewVersions": ["v1"], "sideEffects": "None"}
    hooks = [{"name": f"{name}{n}.lab.example", "clientConfig": to, **common} for n, to in enumerate(configs)]
    api.request(
        "POST", f"{ADMISSION}/{kind}webhookconfigurations", {"metadata": {"name": name}, "webhooks": hooks}
    )


def add_crd(api, plural, description="", **more):
    schema = {"openAPIV3Schema": {"type": "object", "description": description}}
    spec = {
        "group": "lab.example",
        "scope": "Cluster",
        "names": {"plural": plural, "kind": plural.title()},
        "versions": [{"name": "v1", "served": False, "storage": True, "schema": schema}],
    }
    api.request("POST", CRDS, {"metadata": {"name": f"{plural}.lab.example"}, "spec": spec | more})


@contextmanager
def webhooks_at(api, *names):
    add_webhooks(api, "validating", "more", *map(behind, names))
    try:
        yield
    finally:
        api.request("DELETE", f"{ADMISSION}/validatingwebhookconfigurations/more")


@pytest.fixture(scope="module")
def cluster():
    """Four Services are in use, one by each kind. The CRD that names one is on the second page."""
    with Lab() as lab:
        api = ApiServer(lab.host("api"), f"--service-cluster-ip-range={SERVICES},{SERVICES6}")
        api.add_node("worker", INTERNAL)
        for number, (name, address) in enumerate(USED.items()):
            add_service(api, name, [f"10.244.0.{number + 2}"], ["172.16.0.1"], clusterIP=address)
        add_service(api, "six", ["fd00:244::2"], clusterIP="fd00:96::20")
        add_service(api, "headless", ["10.244.0.9"], clusterIP="None")
        add_service(api, "empty", [], ["10.244.0.9"], clusterIP="10.96.0.20")
        add_service(api, "outside", [], type="ExternalName", externalName="hooks.lab.example")

        others = {"url": "https://hooks.lab.example"}, behind("kubernetes")
        add_webhooks(api, "validating", "check", behind("validating"), behind("validating"), *others)
        add_webhooks(api, "mutating", "change", behind("mutating"))
        served = {"group": "m.lab.example", "version": "v1", "groupPriorityMinimum": 1, "versionPriority": 1}
        aggregated = {"metadata": {"name": "v1.m.lab.example"}, "spec": served | behind("metrics")}
        api.request("POST", "/apis/apiregistration.k8s.io/v1/apiservices", aggregated)
        for letter in "abcdefghi":
            add_crd(api, f"{letter}things")
        webhook = {"clientConfig": behind("converter"), "conversionReviewVersions": ["v1"]}
        add_crd(api, "widgets", conversion={"strategy": "Webhook", "webhook": webhook})
        api.checker = api.kubeconfig("checker", [*READ_NODES, *ROLE["rules"]])
        yield api


@pytest.fixture
def topology(lab, cluster):
    topology = Topology(lab, cluster)
    topology.serve("worker", INTERNAL)
    for port in (443, 8443):
        topology.listeners.listen(port)
    return topology


@pytest.fixture
def ends(topology, cluster):
    def program(*flags):
        flags = "--kubeconfig", cluster.checker, "--node-access-network", ACCESS_V4, *flags
        far = Patient(topology.gateway, "--role", "gateway", *flags, nodes=())
        return Patient(topology.control_plane, *flags, nodes=()), far

    return program


def reject(topology, *addresses):
    rule = f"ip daddr {{ {', '.join(addresses)} }} meta l4proto tcp reject with tcp reset"
    topology.nodes.nft(f"table ip lab_dead {{ chain c {{ type filter hook input priority 0; {rule}; }}; }}\n")


def test_each_kind_of_service(topology, ends):
    near, far = ends(*REMOTE)
    for end, port in ((near, ":https"), (far, ":443")):
        found = end.doctor(f"service/default/metrics{port}").finds_nothing()
        assert re.findall(r"connected to ([\d.:]+)", found.steps["connect"]["detail"]) == [
            "10.96.0.13:443",
            "10.244.0.4:8443",
        ]
    detail = near.doctor("service/default/six").finds_nothing().steps["connect"]["detail"]
    assert re.findall(r"translated to ([\w:]+)", detail) == ["fc00:96::20", "fc00:244::2"]
    assert (
        "10.244.0.9:8443"
        in near.doctor("service/default/headless").finds_nothing().steps["connect"]["detail"]
    )
    near.doctor("service/default/outside").warns("target", "ExternalName for hooks.lab.example")
    near.doctor("service/default/absent").blames("target", "does not exist", "kubectl get services")
    near.doctor("service/default/metrics:dns").blames("target", "no such TCP port; it has 443 https", "")

    reject(topology, "10.96.0.20", "10.96.0.13")
    near.doctor("service/default/empty").blames("connect", "no ready endpoint", "describe service empty")
    near.doctor("service/default/metrics").blames("connect", "ClusterIP of", "Its endpoints answer")
    near.doctor("service/default/metrics", "--aggregator-routing").finds_nothing()


def test_with_no_argument_each_webhook_and_aggregated_api_is_dialled(topology, cluster, ends):
    near, far = ends(*REMOTE)
    for end in (near, far):
        assert end.doctor().finds_nothing().steps["services"]["detail"].startswith("reached 4 Services")
    reject(topology, "10.96.0.20")
    with webhooks_at(cluster, "empty", "absent", "headless", "outside", "../nodes/\x1b[2J"):
        near.doctor().warns(
            "services", "(validating webhook more0.lab.example) has no ready endpoint (and 3 more)"
        )

    reject(topology, USED["converter"])
    near.doctor().blames("services", "(conversion webhook of widgets.lab.example)", "on the gateway")
    reject(topology, *USED.values())
    near.doctor().blames("services", "check0.lab.example and 1 more): 10.96.0.11:443 refuses", "Cilium")

    topology.gateway.ip(f"address add {INTERNAL} dev eth0")
    found = far.doctor("service/default/six")
    found.blames("target", "host's network of worker, so it cannot reach ClusterIP", "in a pod")


def test_the_missing_flags_are_named_though_the_seed_answers(lab, topology, ends):
    lab.listeners(topology.seed, "seed", 443)
    topology.seed.ip(f"route add local {SERVICES} dev lo")
    near, far = ends()
    assert near.host.ask(USED["validating"], 443) == "seed"
    both = f"`--remote-network {SERVICES} --remote-network POD_CIDR` at both ends"
    near.doctor().blames("services", "leaves by eth0, where a stranger may answer (and 3 more)", both)
    far.doctor().warns("services", "no --remote-network holds")

    near, _ = ends("--remote-network", SERVICES, "--keep-local", USED["mutating"])
    near.doctor("service/default/metrics").warns(
        "target", "no --remote-network holds endpoint 10.244.0.4:8443"
    )
    near.doctor("service/default/metrics", "--aggregator-routing").blames("target", "endpoint", "POD_CIDR")
    near.doctor().blames("services", f"is kept local by {USED['mutating']}", "--keep-local")


def test_without_a_right_doctor_says_that_it_did_not_look(cluster, ends):
    near, _ = ends(*REMOTE)
    plain = "--kubeconfig", cluster.kubeconfig()
    step = near.doctor(*plain).finds_nothing().steps["services"]
    assert (step["state"], step["detail"][:12]) == ("skipped", "did not look")
    for rule in ROLE["rules"][:3]:
        assert all(f"list {each}.{rule['apiGroups'][0]}" in step["detail"] for each in rule["resources"])
    near.doctor("service/default/metrics", *plain).blames("target", "may not get services", "service-checks")

    rules = [rule for rule in ROLE["rules"] if rule["resources"] != ["endpointslices"]]
    found = near.doctor("--kubeconfig", cluster.kubeconfig("partly", [*READ_NODES, *rules]))
    found.warns("services", "did not look at all: we may not list endpointslices.discovery.k8s.io")


def test_reading_is_bounded_and_says_what_it_left_out(topology, cluster):
    with topology.control_plane.enter(), Client(str(cluster.checker), None, None).session() as session:
        reader = Reader(session, 60, 60)
        uses = [use for kind in KINDS for use in reader.uses(kind)]
        uses += [(Reference("default", f"Not valid {n}"), "a webhook") for n in range(2000)]
        assert len(reader.services(uses)) == 2000
        assert list(map(str, reader.unread)) == ["we follow at most 2000 Services, of 2004"]
        late = Reader(session, 0, 60)
        assert (late.uses(CONVERSION), late.services(uses[:5])) == ([], [])
        assert [str(error).rpartition(": ")[2] for error in late.unread] == ["no answer in time"] * 2


def gauges(sidecar):
    """Those that are not 0."""
    return {
        sample.labels.get("reason", sample.name.rpartition("_")[2]): sample.value
        for sample in sidecar.metrics().samples
        if sample.name.startswith("kubeletdnat_services_") and sample.value
    }


def test_the_probe_counts_services_and_keeps_dialling_while_the_api_server_is_away(topology, cluster, ends):
    near, _ = ends("--remote-network", SERVICES)
    sidecar = near.host.sidecar(*near.flags, "--probe-period", "1s").wait_ready()
    eventually(lambda: gauges(sidecar), 60, equals={"listed": 1, "reachable": 4})
    reject(topology, "10.96.0.20")
    with webhooks_at(cluster, "empty", "six"):
        counts = {"no-backend": 1, "not-carried": 1}
        eventually(lambda: gauges(sidecar), 60, equals={"listed": 1, "reachable": 4, **counts})
        topology.seed.ip(f"route replace prohibit {cluster.address}")
        reject(topology, USED["converter"])
        eventually(lambda: gauges(sidecar), 60, equals={"reachable": 3, "refused": 1, **counts})
    last = sidecar.logs(msg="a Service's probe result changed")[-1]
    assert (last["service"].split()[0], last["result"]) == ("service/default/converter:443", "refused")


@pytest.mark.parametrize(
    ("flags", "requests"), [(REMOTE, 4), ([], 0)], ids=["no-rights", "no-remote-network"]
)
def test_the_probe_is_quiet_where_it_has_nothing_to_do(topology, cluster, flags, requests):
    pod = topology.control_plane
    flags = [*flags, "--kubeconfig", cluster.kubeconfig(), "--node-access-network", ACCESS_V4]
    sidecar = pod.sidecar(*flags, "--probe-period", "1s", "--log-debug").wait_ready()

    def refusals():
        return len(sidecar.logs(msg="the probe cannot read all Services"))

    eventually(refusals, 60, equals=requests)
    consistently(lambda: refusals() == requests, 1.5)
    assert gauges(sidecar) == {}
    assert [r for r in sidecar.logs() if "Service" in r["msg"] and r["level"].lower() != "debug"] == []


def test_the_services_of_500_webhooks_are_all_followed(topology, cluster, ends):
    """Each Service has five ports, and each port counts. The very last one is dead."""
    ports = [{"name": f"port-{port}", "port": port} for port in range(9000, 9005)]
    services = {f"hook-{number}": f"10.96.0.{100 + number}" for number in range(100)}

    def add(name):
        spec = {"ports": ports, "clusterIP": services[name]}
        cluster.request("POST", f"{CORE}/services", {"metadata": {"name": name}, "spec": spec})
        piece = {
            "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}},
            "addressType": "IPv4",
            "ports": ports,
            "endpoints": [{"addresses": ["10.244.0.2"]}],
        }
        cluster.request("POST", "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices", piece)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(add, services))
    for port in ports:
        topology.listeners.listen(port["port"])
    dead = "ip daddr 10.96.0.199 tcp dport 9004 reject with tcp reset"
    topology.nodes.nft(f"table ip lab_dead {{ chain c {{ type filter hook input priority 0; {dead}; }}; }}\n")
    hooks = [
        {"service": {"namespace": "default", "name": name, "port": port["port"]}}
        for name in services
        for port in ports
    ]
    near, _ = ends(*REMOTE)
    add_webhooks(cluster, "validating", "many", *hooks)
    try:
        sidecar = near.host.sidecar(*near.flags, "--probe-period", "1h").wait_ready()
        found = near.doctor().blames("services", "many499.lab.example): 10.96.0.199:9004 refuses", "")
        assert "did not look" not in found.steps["services"]["detail"]
        eventually(lambda: gauges(sidecar), 60, equals={"listed": 1, "reachable": 503, "refused": 1})
    finally:
        cluster.request("DELETE", f"{ADMISSION}/validatingwebhookconfigurations/many")
