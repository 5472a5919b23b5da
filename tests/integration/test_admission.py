"""The real API server holds an agent to its own Node's announcement and pod CIDR."""

import http.client
import json
import ssl
from contextlib import closing

import pytest

from tests.lab import eventually
from tests.lab.accounts import Accounts
from tests.lab.manifests import build

KEY, ENDPOINT, PORT = OURS = [f"kubeletdnat.io/{name}" for name in ("public-key", "endpoint", "listen-port")]
TAINT = {"key": "dedicated", "effect": "NoSchedule"}
OWNER = {"apiVersion": "v1", "kind": "Namespace", "name": "default", "uid": "1"}
POD_CIDR = {"spec": {"podCIDR": "172.25.1.0/24", "podCIDRs": ["172.25.1.0/24"]}}


def notes(annotations):
    return {"metadata": {"annotations": annotations}}


REFUSED = {
    "no annotation but": [
        notes({"other": "new"}),
        notes({"kept": "changed"}),
        notes({"kept": None}),
        notes(None),
        notes({"kubeletdnat.io/addresses": "198.19.0.1"}),
        notes({KEY: "key", "other": "new"}),
    ],
    "no metadata but": [
        {"metadata": {"labels": {"node-role.kubernetes.io/control-plane": ""}}},
        {"metadata": {"labels": {"kubernetes.io/os": "windows"}}},
        {"metadata": {"labels": None}},
        {"metadata": {"finalizers": ["example.com/hold"]}},
        {"metadata": {"ownerReferences": [OWNER]}},
        {"metadata": {"generateName": "other-"}},
    ],
    "nothing in the spec but": [
        {"spec": {"taints": None}},
        {"spec": {"taints": [TAINT | {"effect": "NoExecute"}]}},
        {"spec": {"unschedulable": True}},
        {"spec": {"providerID": "cloud://other"}},
        {"spec": POD_CIDR["spec"] | {"unschedulable": True}},
    ],
}


@pytest.fixture
def accounts(api):
    with Accounts(api) as accounts:
        accounts.install(build("mesh/cluster"))
        api.add_node("worker", "10.1.1.11", annotations={"kept": "as it is"})
        api.patch_node("worker", {"spec": {"taints": [TAINT]}})
        api.add_node("other", "10.1.1.12")
        # A policy takes effect a moment after it is created.
        token = accounts.token("kubeletdnat-node", "worker")
        eventually(lambda: "its pod" in patch(api, token, "other?dryRun=All", notes({KEY: "key"}))[1], 60)
        yield accounts


@pytest.fixture
def agent(accounts):
    """The token of the agent's pod on `worker`."""
    return accounts.token("kubeletdnat-node", "worker")


def patch(api, token, node, body):
    """The status and the message."""
    tls = ssl.create_default_context(cafile=api.authority.certificate)
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/merge-patch+json"}
    with closing(http.client.HTTPConnection(api.address, api.port)) as connection:
        connection.sock = tls.wrap_socket(
            api.host.dial(api.address, api.port, 60), server_hostname=api.address
        )
        connection.request("PATCH", f"/api/v1/nodes/{node}", json.dumps(body), headers)
        response = connection.getresponse()
        return response.status, json.load(response).get("message", "")


def test_an_agent_sets_changes_and_removes_our_annotations_and_sets_a_pod_cidr_once(api, agent):
    for value in ("first", "second", None):
        assert patch(api, agent, "worker", notes(dict.fromkeys(OURS, value))) == (200, "")
        assert [api.get_node("worker")["metadata"]["annotations"].get(name) for name in OURS] == [value] * 3

    assert patch(api, agent, "worker", POD_CIDR) == (200, "")
    another = {"spec": {"podCIDR": "172.25.2.0/24", "podCIDRs": ["172.25.2.0/24"]}}
    assert patch(api, agent, "worker", another)[0] == 422  # Kubernetes's own rule comes first
    assert patch(api, agent, "worker", notes({KEY: "third"})) == (200, "")


def test_a_node_with_no_annotations_labels_or_spec_can_be_announced_on(api, accounts):
    api.request("POST", "/api/v1/nodes", {"metadata": {"name": "bare"}})
    token = accounts.token("kubeletdnat-node", "bare")
    for body in (notes({KEY: "key"}), notes({KEY: None}), POD_CIDR):
        assert patch(api, token, "bare", body) == (200, "")


def test_an_agent_changes_nothing_else_on_its_node(api, agent):
    before = api.get_node("worker")
    for words, bodies in REFUSED.items():
        for body in bodies:
            status, message = patch(api, agent, "worker", body)
            assert (status, words in message) == (403, True), (body, message)
            api.request("PATCH", "/api/v1/nodes/worker?dryRun=All", body)  # others may

    addresses = {"status": {"addresses": [{"type": "InternalIP", "address": "10.1.1.12"}]}}
    assert patch(api, agent, "worker/status", addresses)[0] == 403
    patch(api, agent, "worker", addresses)  # ignored there
    assert api.get_node("worker") == before


def test_an_agent_changes_no_other_node_and_needs_its_pods_token(api, accounts, agent):
    unbound = accounts.token("kubeletdnat-node", None)
    for token, node in ((agent, "other"), (unbound, "worker")):
        for body in (notes({KEY: "key"}), POD_CIDR):
            status, message = patch(api, token, node, body)
            assert (status, "only the Node that its pod runs on" in message) == (403, True), message


def test_the_real_agent_joins_under_the_policy_and_cannot_pass_for_another_node(lab, api, accounts, host):
    flags = ["--pod-cidr=172.25.1.0/24", "--endpoint=192.0.2.7"]
    agent = accounts.run(host, "mesh/cluster", *flags).wait_ready()
    eventually(lambda: api.get_node("worker")["spec"].get("podCIDR"), 60, equals="172.25.1.0/24")
    published = api.get_node("worker")["metadata"]["annotations"]
    key = host.run("wg", "show", "clusternet", "public-key").stdout.strip()
    assert [published[name] for name in OURS] == [key, "192.0.2.7:7838", "7838"]
    assert agent.metrics().value("kubeletdnat_failures_total", step="announce") == 0

    second = lab.host("second")
    api.connect(second)
    misnamed = accounts.run(second, "mesh/cluster", "--node-name=other")
    misnamed.process.wait_for_output("only the Node that its pod runs on")
    assert KEY not in api.get_node("other")["metadata"]["annotations"]
