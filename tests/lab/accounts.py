"""The identities of the shipped manifests on a lab API server, and the product running as each."""

from pathlib import Path
from typing import Any, Self

from . import manifests, rbac
from .apiserver import ApiServer
from .client import ApiError, Client
from .host import Host
from .manifests import NAMESPACE
from .nodes import Object
from .product import Sidecar
from .waiting import eventually

_CORE = f"/api/v1/namespaces/{NAMESPACE}"
_RBAC = "/apis/rbac.authorization.k8s.io/v1"
_ADMISSION = "/apis/admissionregistration.k8s.io/v1"
_COLLECTIONS = {
    "Namespace": "/api/v1/namespaces",
    "ServiceAccount": f"{_CORE}/serviceaccounts",
    "ClusterRole": f"{_RBAC}/clusterroles",
    "ClusterRoleBinding": f"{_RBAC}/clusterrolebindings",
    "Role": f"{_RBAC}/namespaces/{NAMESPACE}/roles",
    "RoleBinding": f"{_RBAC}/namespaces/{NAMESPACE}/rolebindings",
    "ValidatingAdmissionPolicy": f"{_ADMISSION}/validatingadmissionpolicies",
    "ValidatingAdmissionPolicyBinding": f"{_ADMISSION}/validatingadmissionpolicybindings",
}
LEASES = f"/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases"
POLICIES, BINDINGS = (_COLLECTIONS[f"ValidatingAdmissionPolicy{kind}"] for kind in ("", "Binding"))
REPLICAS, GATEWAYS = BOARDS = ("kubeletdnat-replicas", "kubeletdnat-gateways")


def refusal(client: Client, *request: Any) -> str:
    """Empty if it is allowed."""
    try:
        client.request(*request)
    except ApiError as error:
        if error.status != 403:
            raise
        return str(error)
    return ""


class Accounts:
    """Removes on exit what `ApiServer.reset` would leave to the next test."""

    def __init__(self, api: ApiServer) -> None:
        self.api = api

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for collection in (_COLLECTIONS["RoleBinding"], _COLLECTIONS["Role"], f"{_CORE}/pods"):
            self.api.request("DELETE", f"{collection}?gracePeriodSeconds=0")

    def install(self, objects: list[Object]) -> None:
        """Creates the namespace, the rights and the policy among these objects."""
        for thing in manifests.of_kind(objects, *_COLLECTIONS):
            self.api.apply(_COLLECTIONS[thing["kind"]], thing)
        rbac.settle(self.api)
        for binding in manifests.of_kind(objects, "RoleBinding"):
            (role,) = (r for r in manifests.of_kind(objects, "Role") if r["metadata"] == binding["metadata"])
            eventually(lambda b=binding, r=role: self._is_in_force(b["subjects"][0], r["rules"][0]), 60)

    def token(self, account: str, node: str | None) -> str:
        """As a kubelet would get it for a pod on that node. With no node, it is bound to nothing."""
        request: Object = {}
        if node:
            name, containers = f"{account}-{node}", [{"name": "any", "image": "any"}]
            spec = {"nodeName": node, "serviceAccountName": account, "containers": containers}
            pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
            self.api.apply(f"{_CORE}/pods", pod)
            request = {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": name}}
        path = f"{_CORE}/serviceaccounts/{account}/token"
        return self.api.request("POST", path, {"spec": request})["status"]["token"]

    def run(self, host: Host, part: str, *more: str, node: str = "worker") -> Sidecar:
        """Starts the product with the settings and the identity that a part of manifests/ gives it."""
        objects = manifests.build(part)
        flags, environment = manifests.settings(objects)
        outside_a_pod = [f"--master={self.api.url}", "--metrics-address=:8090"]
        if "--role=node" in flags:
            outside_a_pod.append(f"--key-file={host.directory}/wireguard.key")
        flags = [*flags, f"--kubeconfig={self.kubeconfig(objects, node)}", *outside_a_pod, *more]
        return host.sidecar(*flags, env=environment | {"NODE_NAME": node})

    def kubeconfig(self, objects: list[Object], node: str) -> Path:
        (workload,) = manifests.of_kind(objects, "Deployment", "DaemonSet")
        account = workload["spec"]["template"]["spec"].get("serviceAccountName")
        credential = self.token(account, node) if account else self.api.authority.issue("kubeletdnat")
        return self.api.kubeconfig_for(credential)

    def _is_in_force(self, subject: Object, rule: Object) -> bool:
        prefix = f"system:serviceaccount:{NAMESPACE}:" if subject["kind"] == "ServiceAccount" else ""
        action = {"group": rule["apiGroups"][0], "resource": rule["resources"][0], "verb": rule["verbs"][0]}
        spec = {"user": prefix + subject["name"], "resourceAttributes": action | {"namespace": NAMESPACE}}
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        return self.api.request("POST", path, {"spec": spec})["status"]["allowed"]
