"""The real API server holds the gateways' account to gateways' Leases."""

import pytest

from tests.lab import eventually
from tests.lab.accounts import LEASES, Accounts, refusal
from tests.lab.client import Client
from tests.lab.manifests import NAMESPACE, build

GATEWAY, MEMBER = {"kubeletdnat.io/gateway": "true"}, {"kubeletdnat.io/member": "true"}
# Replicas select by a label's presence, so an empty value counts.
OTHERS = {
    "replica": MEMBER,
    "both": GATEWAY | MEMBER,
    "empty-value": GATEWAY | {"kubeletdnat.io/member": ""},
    "stranger": {"other": "true"},
    "bare": None,
}
OURS = f"{LEASES}/kubeletdnat-"  # the policy refuses any other name, whatever the labels
BY_POLICY, BY_ROLE = "a gateway may write only Leases", "cannot "


def lease(name, labels, version=""):
    metadata = {"name": f"kubeletdnat-{name}", "labels": labels, "resourceVersion": version}
    return {"metadata": metadata, "spec": {"holderIdentity": f"after-{version}"}}


@pytest.fixture
def gateway(api):
    with Accounts(api) as accounts:
        accounts.install(build("gateways/cluster"))
        identity = api.authority.issue(f"system:serviceaccount:{NAMESPACE}:kubeletdnat-wireguard-gateway")
        client = Client(api.host, api.address, api.port, api.authority.certificate, identity)
        # A policy takes effect a moment after it is created.
        eventually(
            lambda: BY_POLICY in refusal(client, "POST", f"{LEASES}?dryRun=All", lease("a", MEMBER)), 60
        )
        yield client


def test_a_gateway_writes_gateways_leases_and_can_neither_forge_change_nor_delete_another(api, gateway):
    own = gateway.request("POST", LEASES, lease("own", GATEWAY))["metadata"]["resourceVersion"]
    versions = {
        name: api.request("POST", LEASES, lease(name, labels))["metadata"]["resourceVersion"]
        for name, labels in OTHERS.items()
    }
    before = api.request("GET", LEASES)["items"]

    for name, labels in OTHERS.items():
        for request in (
            ("POST", LEASES, lease("forged", labels)),
            ("PUT", f"{OURS}forged", lease("forged", labels)),  # which creates a Lease too
            ("PUT", f"{OURS}own", lease("own", labels, own)),
            ("PUT", f"{OURS}{name}", lease(name, labels, versions[name])),
            ("PUT", f"{OURS}{name}", lease(name, GATEWAY, versions[name])),
            ("DELETE", f"{OURS}{name}"),
        ):
            assert BY_POLICY in refusal(gateway, *request), request
    for request in (
        ("PATCH", f"{OURS}replica", {"spec": {"holderIdentity": "other"}}),
        ("DELETE", LEASES),
        ("POST", LEASES.replace(NAMESPACE, "kube-system"), lease("elsewhere", GATEWAY)),
    ):
        assert BY_ROLE in refusal(gateway, *request), request
    assert api.request("GET", LEASES)["items"] == before

    gateway.request("PUT", f"{OURS}own", lease("own", GATEWAY, own))
    gateway.request("DELETE", f"{OURS}own")
    assert {each["metadata"]["name"] for each in api.request("GET", LEASES)["items"]} == {
        f"kubeletdnat-{name}" for name in OTHERS
    }
