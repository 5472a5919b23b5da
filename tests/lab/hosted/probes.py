"""What an API server dials besides kubelets: the objects that make it dial, and a request that does."""

import base64
import http.client
import json
import time
import uuid
from contextlib import closing

from ..apiserver import ApiServer
from ..nodes import Object
from .web import HTTP_PORT

BACKEND, HOST_BACKEND = "backend", "host-backend"
# Each probe, and the pod that must answer it. All but the pod proxy go by a Service of the probe's name.
PROBES = {
    "webhook": BACKEND,
    "host-webhook": HOST_BACKEND,
    "conversion": BACKEND,
    "aggregated-api": BACKEND,
    "pod-proxy": BACKEND,
    "service-proxy": BACKEND,
}

_DEFAULT = "/api/v1/namespaces/default"
_API_SERVICES = "/apis/apiregistration.k8s.io/v1/apiservices"
_AGGREGATED, _CONVERTED = "aggregated.lab.example", "converted.lab.example"
_PATHS = {
    "conversion": f"/apis/{_CONVERTED}/v2/widgets/widget",
    "aggregated-api": f"/apis/{_AGGREGATED}/v1/name",
    "pod-proxy": f"{_DEFAULT}/pods/{BACKEND}:{HTTP_PORT}/proxy/",
    "service-proxy": f"{_DEFAULT}/services/service-proxy:http/proxy/",
}


def _behind(api: ApiServer, service: str) -> Object:
    authority = base64.b64encode(api.authority.certificate.read_bytes()).decode()
    return {"service": {"namespace": "default", "name": service, "port": 443}, "caBundle": authority}


def register_webhook(api: ApiServer, name: str) -> None:
    rule = {"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps"]}
    webhook = {
        "name": f"{name}.lab.example",
        "clientConfig": _behind(api, name),
        "rules": [rule],
        "objectSelector": {"matchLabels": {"probe": name}},
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
    }
    collection = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"
    api.request("POST", collection, {"metadata": {"name": name}, "webhooks": [webhook]})


def register_aggregated_api(api: ApiServer) -> None:
    served = {"group": _AGGREGATED, "version": "v1", "groupPriorityMinimum": 100, "versionPriority": 100}
    spec = served | _behind(api, "aggregated-api")
    api.request("POST", _API_SERVICES, {"metadata": {"name": f"v1.{_AGGREGATED}"}, "spec": spec})


def register(api: ApiServer) -> None:
    """Makes the webhooks and the aggregated API. Only a probe's request meets them."""

    def create(collection: str, name: str, **fields: object) -> None:
        api.request("POST", collection, {"metadata": {"name": name}, **fields})

    for name in ("webhook", "host-webhook"):
        register_webhook(api, name)
    register_aggregated_api(api)

    schema = {"openAPIV3Schema": {"type": "object", "properties": {"servedBy": {"type": "string"}}}}
    converter = {"clientConfig": _behind(api, "conversion"), "conversionReviewVersions": ["v1"]}
    widgets = {
        "group": _CONVERTED,
        "scope": "Cluster",
        "names": {"plural": "widgets", "kind": "Widget"},
        "versions": [
            {"name": v, "served": True, "storage": v == "v1", "schema": schema} for v in ("v1", "v2")
        ],
        "conversion": {"strategy": "Webhook", "webhook": converter},
    }
    create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", f"widgets.{_CONVERTED}", spec=widgets)
    widget = {"apiVersion": f"{_CONVERTED}/v1", "kind": "Widget", "metadata": {"name": "widget"}}
    api.process.wait_until(lambda: _ask(api, f"/apis/{_CONVERTED}/v1/widgets", 30, widget)[0] == 201)


def works(api: ApiServer, probe: str, timeout: float) -> bool:
    """Whether the API server dials now, and the right pod answers."""
    pod = PROBES[probe]
    if probe not in _PATHS:
        config_map = {"metadata": {"name": "probe", "labels": {"probe": probe}}}
        return f"served by {pod}." in _ask(api, f"{_DEFAULT}/configmaps?dryRun=All", timeout, config_map)[1]
    if probe == "aggregated-api":
        _check_availability(api, timeout)
    status, body = _ask(api, _PATHS[probe], timeout)
    return status == 200 and json.loads(body).get("servedBy") == pod


def _check_availability(api: ApiServer, timeout: float) -> None:
    """The API server does not dial an API that failed its last check. Any change makes it check again."""
    path = f"{_API_SERVICES}/v1.{_AGGREGATED}"
    deadline = time.monotonic() + timeout
    change = {"metadata": {"annotations": {"probe": uuid.uuid4().hex}}}
    api.request("PATCH", path, change)
    while time.monotonic() < deadline:
        if _ask(api, _PATHS["aggregated-api"], timeout)[1] != "service unavailable\n":
            return
        time.sleep(0.05)


def _ask(api: ApiServer, path: str, timeout: float, body: Object | None = None) -> tuple[int, str]:
    """A GET, or a POST of the body. The status is 0 if no answer came in time."""
    with closing(api.connection()) as connection:
        connection.sock.settimeout(timeout)
        method, text = ("POST", json.dumps(body)) if body else ("GET", None)
        try:
            connection.request(method, path, text, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read().decode()
        except (TimeoutError, http.client.IncompleteRead):
            return 0, ""
