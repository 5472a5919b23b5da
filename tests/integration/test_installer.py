"""--install-gateways against a real API server. The manual's tests run what it installs."""

import json
import re

import pytest

from tests.lab import consistently, eventually, manifests
from tests.lab.accounts import BINDINGS, POLICIES
from tests.lab.egress import SOCKET
from tests.lab.gateways import Gateways
from tests.lab.mesh import LEASES
from tests.lab.webhooks import VALIDATING, CatchAll

OLD, NEW = "registry.example/kubeletdnat:1", "registry.example/kubeletdnat:2"
DEPLOYMENT = "/apis/apps/v1/namespaces/kube-system/deployments/kubeletdnat-wireguard-gateway"
_RBAC, _ADMISSION = "/apis/rbac.authorization.k8s.io/v1", "/apis/admissionregistration.k8s.io/v1"
EVERYTHING = [{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}]
STRANGER = [{"kind": "User", "name": "stranger", "apiGroup": "rbac.authorization.k8s.io"}]
CONTAINERS = {"containers": [{"name": "kubeletdnat", "image": "other"}], "hostPID": True}
# Each collection, and what a tenant might change there.
EDITS = {
    "/api/v1/namespaces/kube-system/serviceaccounts": {"automountServiceAccountToken": False},
    f"{_RBAC}/clusterroles": {"rules": EVERYTHING},
    f"{_RBAC}/clusterrolebindings": {"subjects": STRANGER},
    f"{_RBAC}/namespaces/kube-system/roles": {"rules": []},
    f"{_RBAC}/namespaces/kube-system/rolebindings": {"subjects": STRANGER},
    f"{_ADMISSION}/validatingadmissionpolicies": {"spec": {"validations": [{"expression": "false"}]}},
    f"{_ADMISSION}/validatingadmissionpolicybindings": {"spec": {"validationActions": ["Warn"]}},
    DEPLOYMENT.rpartition("/")[0]: {
        "spec": {"replicas": 0, "paused": True, "template": {"spec": CONTAINERS}}
    },
}


@pytest.fixture
def start(lab, api):
    """Starts a replica, which makes a pass four times a second."""

    def start(image=OLD, *more):
        api.connect(host := lab.host("replica"))
        flags = ["--kubeconfig", api.admin_kubeconfig, "--endpoint=192.0.2.2", "--egress-socket", SOCKET]
        return host.sidecar(*flags, "--install-gateways", image, "--resync-period=500ms", *more).wait_ready()

    yield start
    for process in lab.processes():
        process.kill()
    remove(api)


def remove(api):
    flags = ["--install-gateways", OLD, "--kubeconfig", api.admin_kubeconfig]
    unprivileged = ["setpriv", "--bounding-set=-all", api.host.program()]
    return api.host.run(*unprivileged, "cleanup", "--purge", *flags).stdout


def installed(api):
    """By path, with what an edit may change."""
    return {
        f"{collection}/{thing['metadata']['name']}": {
            key: re.sub(r"account': '[^']*", "", str(value))
            for key, value in thing.items()
            if key not in ("metadata", "status")
        }
        for collection in EDITS
        for thing in api.request("GET", collection)["items"]
        if thing["metadata"]["name"].startswith("kubeletdnat-")
    }


def writes(sidecar):
    return sidecar.logs(msg="wrote an object of the gateways")


def image(api):
    return api.request("GET", DEPLOYMENT)["spec"]["template"]["spec"]["containers"][0]["image"]


def test_each_object_that_is_deleted_or_edited_is_put_back_and_cleanup_leaves_nothing(api, start):
    before = installed(api)
    sidecar = start()
    eventually(lambda: DEPLOYMENT in installed(api), 30)
    right = installed(api)
    assert len(right) - len(before) == 10

    for path in right.keys() - before.keys():
        api.request("DELETE", path)
        eventually(lambda: installed(api), 30, equals=right)
        api.request("PATCH", path, EDITS[path.rpartition("/")[0]])
        eventually(lambda: installed(api), 30, equals=right)

    # The pods' tokens went with the account that was deleted, so there must be new pods.
    account = api.request(
        "GET", DEPLOYMENT.replace("apis/apps", "api").replace("deployments", "serviceaccounts")
    )
    assert account["metadata"]["uid"] in str(api.request("GET", DEPLOYMENT)["spec"]["template"])
    api.request("DELETE", f"/api/v1/namespaces/kube-system/serviceaccounts/{account['metadata']['name']}")
    eventually(lambda: account["metadata"]["uid"] not in str(api.request("GET", DEPLOYMENT)["spec"]), 30)

    # With a field that cannot change.
    other = api.request("GET", path := f"{_RBAC}/clusterrolebindings/kubeletdnat-wireguard-gateway-installed")
    other |= {"metadata": {"name": other["metadata"]["name"]}, "roleRef": other["roleRef"] | {"name": "view"}}
    with sidecar.paused():
        api.request("DELETE", path)
        api.request("POST", f"{_RBAC}/clusterrolebindings", other)
    eventually(lambda: installed(api), 30, equals=right)
    count = len(writes(sidecar))
    consistently(lambda: len(writes(sidecar)) == count, 1)

    sidecar.kill()
    assert remove(api) == "removed 11 objects from the hosted cluster\n"
    assert installed(api) == before
    assert "kubeletdnat" not in api.kubectl("get", "leases", "--all-namespaces").stdout


def test_of_two_versions_the_newer_replica_wins_with_no_write_loop_and_a_rollback_is_followed(api, start):
    old = start(OLD)
    eventually(lambda: DEPLOYMENT in installed(api), 30)
    consistently(lambda: image(api) == OLD, 1)  # a Lease's age has whole seconds
    count, new = len(writes(old)), start(NEW, "--node-cidr=10.1.0.0/16", '--gateway-pod={"hostNetwork":true}')
    eventually(lambda: image(api), 30, equals=NEW)
    stored = api.request("GET", DEPLOYMENT)
    consistently(lambda: api.request("GET", DEPLOYMENT) == stored, 3)
    assert (len(writes(old)), len(writes(new))) == (count, 1)
    pod = stored["spec"]["template"]["spec"]
    assert {"name": "KUBELETDNAT_NODE_CIDR", "value": "10.1.0.0/16"} in pod["containers"][0]["env"]
    assert pod["hostNetwork"]

    assert new.stop() == 0
    eventually(lambda: image(api), 30, equals=OLD)


def test_a_refused_install_is_named_by_the_log_and_by_doctor_and_is_made_once_it_is_allowed(api, start):
    api.add_node("worker", "10.1.1.11")
    with CatchAll(api, kinds=[VALIDATING], resources=["deployments"]):
        sidecar = start()
        eventually(lambda: sidecar.metrics().value("kubeletdnat_failures_total", step="install"), 30)
        assert "policy.tenant.example" in str(sidecar.logs(msg="cannot install the gateways"))
        assert sidecar.host.kubeletdnat("doctor", check=False).returncode == 1
    eventually(lambda: DEPLOYMENT in installed(api), 30)


def test_a_policy_that_refuses_updates_costs_no_gateway(api, start):
    start()
    eventually(lambda: DEPLOYMENT in installed(api), 30)
    rule = {"apiGroups": ["apps"], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": ["*"]}
    policy = {"matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": "false"}]}
    api.request("POST", POLICIES, {"metadata": {"name": "frozen"}, "spec": policy})
    binding = {"policyName": "frozen", "validationActions": ["Deny"]}
    api.request("POST", BINDINGS, {"metadata": {"name": "frozen"}, "spec": binding})
    label = "label", "deployments", "--all", "--namespace=kube-system", "a=b", "--dry-run=server"
    eventually(lambda: api.kubectl(*label, check=False).returncode, 30)
    stored, new = api.request("GET", DEPLOYMENT), start(NEW)
    eventually(lambda: "frozen" in str(new.logs(msg="cannot install the gateways")), 30)
    assert api.request("GET", DEPLOYMENT) == stored


def test_when_the_newest_replica_dies_another_takes_over_though_gateways_still_vouch_for_it(lab, api, start):
    world = Gateways.of(lab, api, replicas=2, gateways=1)
    world.names_networks, world.gateways[0].extra_flags = False, ["--member-ttl=4s"]
    world.gateways[0].start()
    for replica, version in zip(world.replicas, (OLD, NEW), strict=True):
        replica.use_socket()
        own = ["--kubeconfig", api.admin_kubeconfig, "--member-ttl=4s", "--resync-period=500ms"]
        replica.start(*own, "--install-gateways", version).wait_ready()
        eventually(lambda one=version: DEPLOYMENT in installed(api) and image(api) == one, 30)
        consistently(lambda one=version: image(api) == one, 1)
    world.wait_connected()
    eventually(lambda: world.replicas[1].key in str(world.gateway_leases()), 30)
    world.replicas[1].agent.kill()
    eventually(lambda: image(api), 20, equals=OLD)


def test_a_bad_field_for_the_pods_leaves_the_deployment_that_works(api, start):
    start()
    eventually(lambda: DEPLOYMENT in installed(api), 30)
    consistently(lambda: image(api) == OLD, 1)
    stored, new = api.request("GET", DEPLOYMENT), start(NEW, '--gateway-pod={"dnsPolicy":"Wrong"}')
    eventually(lambda: "dnsPolicy" in str(new.logs(msg="cannot install the gateways")), 30)
    assert api.request("GET", DEPLOYMENT) == stored


def test_an_installed_gateway_joins_unprivileged_and_can_touch_no_other_lease(lab, api, start):
    replica = start()
    eventually(lambda: DEPLOYMENT in installed(api), 30)
    pod = api.request("GET", DEPLOYMENT)["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert ("initContainers" not in pod, "privileged" not in json.dumps(pod)) == (True, True)

    account = f"/api/v1/namespaces/kube-system/serviceaccounts/{pod['serviceAccountName']}"
    kubeconfig = api.kubeconfig_for(api.request("POST", f"{account}/token", {"spec": {}})["status"]["token"])
    api.connect(host := lab.host("gateway"))
    host.sh("mount -n --bind -o ro /proc/sys /proc/sys")
    settings = {each["name"]: each["value"] for each in container["env"]}
    host.sidecar(*container["args"][1:], "--kubeconfig", kubeconfig, env=settings)
    eventually(lambda: replica.metrics()["kubeletdnat_gateways"], 30)
    (seen,) = json.loads(replica.host.kubeletdnat("status", "-o", "json").stdout)["gateways"]
    assert "otherFlags" not in seen

    def refusal(verb, name, labels, **more):
        metadata = {"name": name, "namespace": "kube-system", "labels": labels, **more}
        lease = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata}
        user = f"--as=system:serviceaccount:kube-system:{pod['serviceAccountName']}"
        return manifests.kubectl(api, [lease], verb, user, "--dry-run=server", check=False).stderr

    ours = {"kubeletdnat.io/gateway": "true"}
    eventually(lambda: "may write only" in refusal("create", "kube-scheduler", ours), 30)
    assert refusal("create", "kubeletdnat-any", ours) == ""
    stored = api.request("POST", LEASES, {"metadata": {"name": "kube-scheduler"}})["metadata"]
    assert "may write only" in refusal(
        "replace", "kube-scheduler", ours, resourceVersion=stored["resourceVersion"]
    )
    assert "may write only" in refusal("delete", "kube-scheduler", ours)
