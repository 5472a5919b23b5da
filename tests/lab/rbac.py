"""Users of the lab's API server, and what they may do."""

import uuid
from collections.abc import Sequence

from .client import Client
from .nodes import Object
from .waiting import eventually

READ_NODES = ({"apiGroups": [""], "resources": ["nodes"], "verbs": ["get", "list", "watch"]},)

_GROUP = "rbac.authorization.k8s.io"
_ACCOUNTS = "/api/v1/namespaces/default/serviceaccounts"


def grant(api: Client, user: str, rules: Sequence[Object]) -> None:
    """Gives the user, and the service account of that name, just these rules. Returns once they hold."""
    account = {"kind": "ServiceAccount", "name": user, "namespace": "default"}
    _bind(api, f"lab-{user}", rules, [{"kind": "User", "name": user}, account])
    settle(api)


def settle(api: Client) -> None:
    """Waits until the authorizer has seen every change to cluster roles and their bindings."""
    # Its caches are filled in order: once it knows a newer role and binding, it knows the older ones.
    marker = uuid.uuid4().hex
    rule = {"nonResourceURLs": [f"/{marker}"], "verbs": ["get"]}
    _bind(api, "lab:marker", [rule], [{"kind": "User", "name": marker}])
    review = {"spec": {"user": marker, "nonResourceAttributes": {"path": f"/{marker}", "verb": "get"}}}
    path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    eventually(lambda: api.request("POST", path, review)["status"]["allowed"])


def token(api: Client, user: str) -> str:
    """A new token of the service account `default/<user>`."""
    api.apply(_ACCOUNTS, {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": user}})
    request = {"spec": {"expirationSeconds": 7 * 24 * 3600}}
    return api.request("POST", f"{_ACCOUNTS}/{user}/token", request)["status"]["token"]


def revoke_all(api: Client) -> None:
    """Deletes every cluster role and binding but Kubernetes's own."""
    for kind in ("clusterrolebindings", "clusterroles"):
        api.request("DELETE", f"/apis/{_GROUP}/v1/{kind}?labelSelector=!kubernetes.io/bootstrapping")


def _bind(api: Client, name: str, rules: Sequence[Object], subjects: list[Object]) -> None:
    head = {"apiVersion": f"{_GROUP}/v1", "metadata": {"name": name}}
    api.apply(f"/apis/{_GROUP}/v1/clusterroles", {**head, "kind": "ClusterRole", "rules": list(rules)})
    role = {"apiGroup": _GROUP, "kind": "ClusterRole", "name": name}
    binding = {**head, "kind": "ClusterRoleBinding", "roleRef": role, "subjects": subjects}
    api.apply(f"/apis/{_GROUP}/v1/clusterrolebindings", binding)
