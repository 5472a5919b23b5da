"""The boards as Helm and kustomize install them: who may write them, and how long they live."""

import os

import pytest
import yaml

from tests.lab import eventually, manifests, release
from tests.lab.accounts import BINDINGS, BOARDS, GATEWAYS, POLICIES, REPLICAS, Accounts, refusal
from tests.lab.client import Client
from tests.lab.manifests import MANIFESTS, NAMESPACE, build, of_kind
from tests.lab.programs import find

ACCOUNT = f"system:serviceaccount:{NAMESPACE}:kubeletdnat-"
NOTE = {"kubeletdnat.io/someone": "here"}
CLUSTER_WIDE = ("ClusterRole", "ClusterRoleBinding", "ValidatingAdmissionPolicy")
APPLY = "application/apply-patch+yaml"


def client_of(api, user):
    return Client(api.host, api.address, api.port, api.authority.certificate, api.authority.issue(user))


def may(client, *request):
    return not refusal(client, *request)


def shipped(name):
    """A policy like the boards."""
    found = of_kind(build("bases/member-rbac"), "ValidatingAdmissionPolicy")
    (board,) = (each for each in found if each["metadata"]["name"] == REPLICAS)
    return board | {"metadata": {"name": name}}


def annotate(client, name):
    return may(client, "PATCH", f"{POLICIES}/{name}", {"metadata": {"annotations": NOTE}})


def put_back(client, name):
    return may(client, "PATCH", f"{POLICIES}/{name}?fieldManager=member", shipped(name), APPLY)


def policies(api):
    return {each["metadata"]["name"]: each["metadata"] for each in api.request("GET", POLICIES)["items"]}


def annotated(api):
    return {
        name for name, each in policies(api).items() if NOTE.items() <= each.get("annotations", {}).items()
    }


def test_each_account_reads_its_boards_writes_its_own_and_touches_no_other_policy_or_binding(api):
    with Accounts(api) as accounts:
        accounts.install(build("mesh/cluster"))
        accounts.install(build("gateways/cluster"))
        guards = {"kubeletdnat-member", "kubeletdnat-node", "kubeletdnat-wireguard-gateway"}
        assert policies(api).keys() == {*BOARDS, *guards}
        names = [*policies(api), "new"]

        for user, reads, writes in [
            ("kubeletdnat", {*BOARDS}, {REPLICAS}),
            (ACCOUNT + "control-plane", {*BOARDS}, {REPLICAS}),
            (ACCOUNT + "wireguard-gateway", {*BOARDS}, {GATEWAYS}),
            (ACCOUNT + "node", {REPLICAS}, set()),
        ]:
            client = client_of(api, user)
            by_name = f"{POLICIES}?fieldSelector=metadata.name%3D"
            assert {name for name in names if may(client, "GET", by_name + name)} == reads
            assert {name for name in names if annotate(client, name)} == writes
            for name in writes:
                api.request("DELETE", f"{POLICIES}/{name}")
            assert {name for name in names if put_back(client, name)} == writes
            assert policies(api).keys() == {*BOARDS, *guards}

            assert not may(client, "GET", POLICIES)
            for name in names:
                spec = {"policyName": name, "validationActions": ["Deny"]}
                binding = shipped(name) | {"kind": "ValidatingAdmissionPolicyBinding", "spec": spec}
                for request in [
                    ("POST", POLICIES, shipped(name)),
                    ("DELETE", f"{POLICIES}/{name}"),
                    ("POST", BINDINGS, binding),
                    ("PATCH", f"{BINDINGS}/{name}?fieldManager=member", binding, APPLY),
                    ("DELETE", f"{BINDINGS}/{name}"),
                ]:
                    assert not may(client, *request), (user, request)


@pytest.mark.parametrize("is_server_side", ["true", "false"], ids=["as Helm 4", "as Helm 3"])
def test_an_upgrade_of_the_released_chart_brings_boards_that_keep_their_notes_until_the_uninstall(
    api, is_server_side
):
    def helm(*args):
        # Other tests leave accounts in the usual namespace, which Helm would not adopt.
        api.host.run(find("helm"), f"--kubeconfig={api.admin_kubeconfig}", "--namespace=by-helm", *args)

    released, chart = (release.tree(version) / "manifests/chart" for version in release.VERSIONS)
    helm("install", "ours", released, "--create-namespace", f"--server-side={is_server_side}")
    try:
        replica = client_of(api, "system:serviceaccount:by-helm:kubeletdnat-control-plane")
        gateway = client_of(api, "system:serviceaccount:by-helm:kubeletdnat-wireguard-gateway")
        assert not annotate(replica, REPLICAS)

        helm("upgrade", "ours", chart, "--reset-then-reuse-values")
        eventually(lambda: annotate(replica, REPLICAS))
        api.request("DELETE", f"{POLICIES}/{GATEWAYS}")
        eventually(lambda: put_back(gateway, GATEWAYS) and annotate(gateway, GATEWAYS))

        helm("upgrade", "ours", chart, "--reuse-values", "--set=image.tag=next")
        assert annotated(api) == {*BOARDS}
    finally:
        helm("uninstall", "ours")
    assert policies(api) == {}


@pytest.mark.parametrize("way", [[], ["--server-side"]], ids=["client-side", "server-side"])
def test_applying_again_keeps_the_notes_and_deleting_removes_the_boards(api, way):
    objects = of_kind(build("gateways/cluster"), *CLUSTER_WIDE)
    apply = ["apply", "--validate=false", "--openapi-patch=false", *way]
    manifests.kubectl(api, objects, *apply)
    for user, board in (("control-plane", REPLICAS), ("wireguard-gateway", GATEWAYS)):
        eventually(lambda: annotate(client_of(api, ACCOUNT + user), board))  # noqa: B023

    manifests.kubectl(api, objects, *apply)
    assert annotated(api) == {*BOARDS}
    manifests.kubectl(api, objects, "delete", "--wait=false")
    assert policies(api) == {}


def test_members_under_another_prefix_and_namespace_may_make_the_boards_that_they_look_for(api, tmp_path):
    part = os.path.relpath(MANIFESTS / "gateways/cluster", tmp_path)
    own = {"resources": [part], "namePrefix": "my-", "namespace": "tunnel"}
    (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump(own))
    manifests.kubectl(api, of_kind(build(tmp_path), *CLUSTER_WIDE), "create", "--validate=false")

    for user, board in (("control-plane", REPLICAS), ("wireguard-gateway", GATEWAYS)):
        client = client_of(api, f"system:serviceaccount:tunnel:my-kubeletdnat-{user}")
        eventually(lambda: put_back(client, board) and annotate(client, board))  # noqa: B023
    assert annotated(api) == {*BOARDS}
