"""The manifests are valid, and their roles are enough and no more."""

import json

import pytest
import yaml

from kubeletdnat.plan.topology import DEFAULT_PORT
from tests.lab import consistently, eventually, manifests
from tests.lab.accounts import BOARDS, GATEWAYS, LEASES, REPLICAS, Accounts, refusal
from tests.lab.client import Client
from tests.lab.manifests import MANIFESTS, NAMESPACE, build, of_kind
from tests.lab.programs import LabError

READ = {"get", "list", "watch"}
WRITE = {"list", "watch", "create", "update", "delete"}
SERVICE_ACCOUNT = f"system:serviceaccount:{NAMESPACE}:"
# For each part that runs the product: who it is, and its verbs on Nodes and on our namespace's Leases.
RIGHTS = {
    "vpn/control-plane": ("kubeletdnat", READ, set()),
    "vpn/cluster": (SERVICE_ACCOUNT + "kubeletdnat-gateway", READ, set()),
    "mesh/control-plane": ("kubeletdnat", READ, WRITE),
    "mesh/cluster": (SERVICE_ACCOUNT + "kubeletdnat-node", READ | {"patch"}, {"list", "watch"}),
    "gateways/control-plane": ("kubeletdnat", READ, WRITE),
    "gateways/cluster": (SERVICE_ACCOUNT + "kubeletdnat-wireguard-gateway", {"list", "watch"}, WRITE),
}
# The boards that a part reads, and the one that it writes.
BOARD_RIGHTS = {
    "mesh/control-plane": (BOARDS, REPLICAS),
    "mesh/cluster": ([REPLICAS], None),
    "gateways/control-plane": (BOARDS, REPLICAS),
    "gateways/cluster": (BOARDS, GATEWAYS),
}
PARTS = [*RIGHTS, "monitoring", "components/openvpn-server", "mesh/uninstall"]
JOB = {
    "apiVersion": "batch/v1",
    "kind": "Job",
    "metadata": {"name": "once", "labels": {"kubeletdnat.io/init": "true"}},
    "spec": {"template": {"spec": {"restartPolicy": "Never", "containers": [{"name": "a", "image": "a"}]}}},
}


@pytest.fixture
def accounts(api):
    with Accounts(api) as accounts:
        yield accounts


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    """The objects of each part, and of the components that no part includes."""
    directory = tmp_path_factory.mktemp("manifests")
    init = manifests.with_workload(directory / "init", JOB, {"KUBELETDNAT_ROLE": "control-plane"}, "init")
    legacy = manifests.edited(
        directory / "legacy", "vpn/cluster", {}, ["iptables-legacy", "service-checks", "events"]
    )
    plane = of_kind(build("bases/apiserver"), "Deployment")[0]
    endpoint = {"KUBELETDNAT_ENDPOINT": "192.0.2.2"}
    egress = manifests.with_workload(
        directory / "egress", plane, endpoint, "egress", "network-policy", "own-service"
    )
    more = {"init": build(init), "legacy": build(legacy), "egress": build(egress)}
    return {part: build(part) for part in PARTS} | more


def rights_for(part):
    """What the hosted cluster is given, for either end."""
    return build(part.split("/")[0] + "/cluster")


def add_dead_member(api, kind="member"):
    notes = {"kubeletdnat.io/public-key": "A" * 42 + "E=", "kubeletdnat.io/addresses": "198.19.0.1"}
    metadata = {"name": "dead", "labels": {f"kubeletdnat.io/{kind}": "true"}, "annotations": notes}
    api.request("POST", LEASES, {"metadata": metadata, "spec": {"leaseDurationSeconds": 1}})


def leases(api):
    return {lease["metadata"]["name"]: lease["spec"] for lease in api.request("GET", LEASES)["items"]}


def test_every_built_in_kind_passes_a_strict_dry_run(api, everything):
    objects = [thing for part in everything.values() for thing in part]
    built_in = [thing for thing in objects if not thing["apiVersion"].startswith("monitoring.coreos.com/")]
    assert {thing["kind"] for thing in objects if thing not in built_in} == {"PodMonitor", "PrometheusRule"}
    for name in {thing["metadata"].get("namespace", "default") for thing in built_in} - {"default"}:
        api.apply("/api/v1/namespaces", {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
    dry_run = ["apply", "--server-side", "--dry-run=server", "--validate=strict", "--warnings-as-errors"]

    result = manifests.kubectl(api, built_in, *dry_run)
    assert result.stdout.count("(server dry run)") == len(built_in)

    misspelt = json.loads(json.dumps(built_in).replace("readOnlyRootFilesystem", "readonlyRootFilesystem"))
    result = manifests.kubectl(api, of_kind(misspelt, "DaemonSet"), *dry_run, check=False)
    assert "readonlyRootFilesystem" in result.stderr


def test_no_file_is_left_out_of_the_parts():
    """So the dry run sees them all."""
    reached = set()
    waiting = [MANIFESTS / part for part in (*PARTS, "components/init", "components/iptables-legacy")]
    others = "service-checks", "events", "forwarding", "egress", "network-policy", "own-service"
    waiting += [MANIFESTS / "components" / name for name in others]
    while waiting:
        path = waiting.pop().resolve()
        reached.add(path := path / "kustomization.yaml" if path.is_dir() else path)
        if path.name == "kustomization.yaml":
            document = yaml.safe_load(path.read_text())
            names = [*document.get("resources", []), *document.get("components", [])]
            names += document.get("configurations", [])
            names += [patch["path"] for patch in document.get("patches", []) if "path" in patch]
            waiting += [path.parent / name for name in names]
    assert reached == set(MANIFESTS.rglob("*.yaml")) - set(MANIFESTS.glob("*chart/**/*.yaml"))


def test_our_containers_have_a_read_only_root_and_only_the_capabilities_they_need(everything):
    for part in (*RIGHTS, "init", "legacy", "egress"):
        (workload,) = of_kind(everything[part], "Deployment", "DaemonSet", "Job")
        pod = workload["spec"]["template"]["spec"]
        containers = {each["name"]: each for each in pod["containers"] + pod.get("initContainers", [])}
        context = containers["kubeletdnat"]["securityContext"]
        assert ("kubeletdnat-prepare" in containers) == part.endswith("control-plane"), part
        needed = ["NET_ADMIN", "NET_RAW"] if part == "legacy" else ["NET_ADMIN"]
        assert context["capabilities"] == {"drop": ["ALL"], "add": needed}, part
        assert (context["readOnlyRootFilesystem"], context["allowPrivilegeEscalation"]) == (True, False), part
        privileged = [
            name for name, c in containers.items() if c.get("securityContext", {}).get("privileged")
        ]
        assert privileged == [], part


@pytest.mark.parametrize("components", [["sidecar"], ["mesh-member"], ["seed", "iptables-legacy"]], ids=str)
def test_the_pod_is_prepared_after_its_own_init_containers_and_as_the_sidecar_would(tmp_path, components):
    own = {"containers": [{"name": "a", "image": "a"}], "initContainers": [{"name": "b", "image": "b"}]}
    head = {"apiVersion": "apps/v1", "kind": "StatefulSet", "spec": {"template": {"spec": own}}}
    workload = head | {"metadata": {"name": "own", "labels": {"kubeletdnat.io/run": "true"}}}
    objects = build(manifests.with_workload(tmp_path, workload, {"KUBELETDNAT_MTU": "0"}, *components))
    pod = of_kind(objects, "StatefulSet")[0]["spec"]["template"]["spec"]

    (sidecar, _), (first, prepare) = pod["containers"], pod["initContainers"]
    assert (sidecar["name"], first["name"], prepare["args"]) == (
        "kubeletdnat",
        "b",
        ["prepare", *sidecar["args"][1:]],
    )
    for field in ("image", "envFrom", "securityContext"):
        assert prepare[field] == sidecar[field]
    missing = {each["name"] for each in sidecar["env"] if each not in prepare["env"]}
    assert missing <= {"KUBELETDNAT_READY_TIMEOUT", "KUBELETDNAT_MEMBER_NAMESPACE"}


@pytest.mark.parametrize("part", RIGHTS)
def test_the_pod_monitor_selects_each_pod_and_its_port(part):
    (monitor,) = of_kind(build("monitoring"), "PodMonitor")
    (workload,) = of_kind(build(part), "Deployment", "DaemonSet")
    template = workload["spec"]["template"]
    assert monitor["spec"]["selector"]["matchLabels"].items() <= template["metadata"]["labels"].items()
    (ours,) = (each for each in template["spec"]["containers"] if each["name"] == "kubeletdnat")
    assert monitor["spec"]["podMetricsEndpoints"][0]["port"] == ours["ports"][0]["name"]


def test_the_gateways_spread_and_the_udp_service_select_their_pods():
    (gateway,) = of_kind(build("gateways/cluster"), "Deployment")
    pod = gateway["spec"]["template"]
    (spread,) = pod["spec"]["topologySpreadConstraints"]
    assert spread["labelSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()

    seed = build("gateways/control-plane")
    (replica,) = of_kind(seed, "Deployment")
    (udp,) = (
        each["spec"] for each in of_kind(seed, "Service") if each["spec"].get("publishNotReadyAddresses")
    )
    assert udp["selector"].items() <= replica["spec"]["template"]["metadata"]["labels"].items()
    assert [(port["protocol"], port["port"]) for port in udp["ports"]] == [("UDP", DEFAULT_PORT)]
    assert manifests.settings(seed)[1]["KUBELETDNAT_ENDPOINT"].endswith(f":{DEFAULT_PORT}")


@pytest.mark.parametrize(
    ("component", "labels"), [("sidecar", {"kubeletdnat.io/run": "true"}), ("seed", {}), ("egress", {})]
)
@pytest.mark.parametrize("platform", ["kamaji", "k0smotron"])
def test_a_component_refuses_a_platform_that_it_cannot_patch(tmp_path, platform, component, labels):
    own = yaml.safe_load((MANIFESTS.parent / f"examples/{platform}.yaml").read_text())
    own["metadata"]["labels"] = labels
    with pytest.raises(LabError, match="use its recipe in examples"):
        build(manifests.with_workload(tmp_path, own, {"KUBELETDNAT_SEAL": "true"}, component))


def test_a_gateway_whose_only_ipv6_is_its_cluster_cidr_turns_ready(api, accounts, host, tmp_path):
    values = {"KUBELETDNAT_CLUSTER_CIDR": "fd00:244::/48"}
    part = manifests.edited(tmp_path / "copy", "gateways/cluster", values, ["forwarding"])
    accounts.install(objects := build(part))
    (workload,) = of_kind(objects, "Deployment")
    (forwarding,) = workload["spec"]["template"]["spec"]["initContainers"]

    host.run(*forwarding["command"], env=manifests.settings(objects)[1])
    host.sh("mount -n --bind -o ro /proc/sys /proc/sys")
    accounts.run(host, part).wait_ready()
    assert host.sh("cat /proc/sys/net/ipv6/conf/all/forwarding") == "1\n"


@pytest.mark.parametrize("part", RIGHTS)
def test_a_role_may_do_nothing_else(api, accounts, part):
    user, on_nodes, on_leases = RIGHTS[part]
    accounts.install(rights_for(part))

    def allowed(user, namespace):
        review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectRulesReview"}
        options = ["create", f"--as={user}", "--validate=false", "--output=json"]
        answer = manifests.kubectl(api, [review | {"spec": {"namespace": namespace}}], *options)
        status = json.loads(answer.stdout)["status"]
        return {
            (target + name, verb)
            for rule in status["resourceRules"] + status["nonResourceRules"]
            for target in rule.get("resources") or rule["nonResourceURLs"]
            for name in [f"/{name}" for name in rule.get("resourceNames", [])] or [""]
            for verb in rule["verbs"]
        }

    anybody = allowed(f"{user}-stranger", NAMESPACE)
    everywhere = {("nodes", verb) for verb in on_nodes}
    read, own = BOARD_RIGHTS.get(part, ([], None))
    everywhere |= {
        (f"validatingadmissionpolicies/{name}", verb) for name in read for verb in ("list", "watch")
    }
    everywhere |= {(f"validatingadmissionpolicies/{own}", verb) for verb in ("create", "patch") if own}
    assert allowed(user, "kube-system") - anybody == everywhere
    inside = {("leases", verb) for verb in on_leases}
    if own == REPLICAS:
        inside |= {("pods", "list"), ("pods", "patch"), ("pods/eviction", "create")}
    assert allowed(user, NAMESPACE) - anybody == everywhere | inside


def test_the_sidecar_may_only_add_tolerations_to_a_pod_that_has_no_node(api, accounts):
    accounts.install(build("gateways/cluster"))
    for name, place in (("waiting", {}), ("placed", {"nodeName": "worker"})):
        pod = {"metadata": {"name": name}, "spec": {"containers": [{"name": "a", "image": "a"}]} | place}
        api.request("POST", f"/api/v1/namespaces/{NAMESPACE}/pods", pod)

    authority = api.authority
    sidecar = Client(api.host, api.address, api.port, authority.certificate, authority.issue("kubeletdnat"))

    def refused(name, path, value):
        patch = [{"op": "add", "path": path, "value": value}], "application/json-patch+json"
        return refusal(sidecar, "PATCH", f"/api/v1/namespaces/{NAMESPACE}/pods/{name}?dryRun=All", *patch)

    toleration = "/spec/tolerations/-", {"key": "a", "operator": "Exists"}
    eventually(lambda: "may only add tolerations" in refused("placed", *toleration), 30)
    assert "may only add tolerations" in refused("waiting", "/spec/containers/0/image", "other")
    assert refused("waiting", *toleration) == ""


@pytest.mark.parametrize("part", RIGHTS)
def test_a_role_is_enough(api, accounts, host, part):
    accounts.install(rights_for(part))
    api.add_node("worker", "10.1.1.11")
    sidecar = accounts.run(host, part, "--member-ttl=2s").wait_ready()

    api.set_addresses("worker", internal="10.1.1.99")
    eventually(lambda: "10.254.1.99" in str(host.netfilter()), 60)
    if part == "mesh/cluster":
        eventually(
            lambda: "kubeletdnat.io/public-key" in api.get_node("worker")["metadata"]["annotations"], 60
        )
    if RIGHTS[part][2] == WRITE:
        ((own, first),) = leases(api).items()
        if part != "gateways/cluster":
            add_dead_member(api, "gateway" if part == "gateways/control-plane" else "member")
            eventually(lambda: set(leases(api)), 60, equals={own})
        eventually(lambda: leases(api)[own]["renewTime"] > first["renewTime"], 60)
    assert host.kubeletdnat("status").returncode == 0
    if part == "gateways/cluster":
        assert (sidecar.stop(), leases(api)) == (0, {})
    assert "forbidden" not in sidecar.process.output()


@pytest.mark.parametrize(
    ("part", "resource", "verb"),
    [
        (part, resource, verb)
        for part, (_, *verbs) in RIGHTS.items()
        if part != "gateways/control-plane"  # it has the very roles of mesh/control-plane
        for resource, granted in zip(("nodes", "leases"), verbs, strict=True)
        # The product never gets one Node. A list shows as much, and Kubermatic's role has the verb too.
        for verb in sorted(granted - {"get"})
    ],
)
def test_a_role_breaks_without_any_one_verb(api, accounts, host, part, resource, verb):
    objects = rights_for(part)
    for role in of_kind(objects, "Role", "ClusterRole"):
        for rule in role["rules"]:
            if rule["resources"] == [resource] and verb in rule["verbs"]:
                rule["verbs"].remove(verb)
    accounts.install(objects)
    api.add_node("worker", "10.1.1.11")
    sidecar = accounts.run(host, part, "--member-ttl=2s")

    if (part, verb) == ("gateways/cluster", "delete"):
        sidecar.wait_ready().stop()
        assert 'cannot delete resource \\"leases\\"' in sidecar.process.output()
        assert leases(api)
    elif verb == "delete":
        add_dead_member(api)
        sidecar.process.wait_for_output("a member expired")
        consistently(lambda: "dead" in leases(api))
    else:
        sidecar.process.wait_for_output(f'cannot {verb} resource \\"{resource}\\"')
