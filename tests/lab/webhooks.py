"""A tenant's policy webhooks, which judge every write and leave no namespace out."""

import base64
import json
import socketserver
import ssl
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from typing import Self

from .apiserver import ApiServer
from .client import ApiError
from .host import Host
from .nodes import Object
from .waiting import eventually

ADMISSION = "/apis/admissionregistration.k8s.io/v1"
MUTATING, VALIDATING = BOTH = ("mutatingwebhookconfigurations", "validatingwebhookconfigurations")
NAME = "policy.tenant.example"
_REGISTERED = "/api/v1/namespaces/default/configmaps?dryRun=All"


class WebhookServer:
    """Serves on every address of a host, from threads of this process."""

    def __init__(
        self, api: ApiServer, host: Host, names: Sequence[str], port: int = 8443, *, pools: bool = False
    ) -> None:
        """`names` are those by which the API server calls it: addresses, or as `NAME.NAMESPACE.svc`."""
        self.port, self.delay = port, 0.0
        self.allows: Callable[[Object], bool] = lambda request: True
        self.code = 403  # of a refusal
        self.patch: list[Object] = []  # which a mutating webhook applies
        self.requests: list[Object] = []
        identity = api.authority.issue("webhook", hosts=names)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(identity.certificate, identity.key)
        with host.namespaces.network():
            self._server = _Server(("", port), _PoolingHandler if pools else _Handler)
        self._server.webhook = self
        self._server.socket = tls.wrap_socket(
            self._server.socket, server_side=True, do_handshake_on_connect=False
        )
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 256
    webhook: WebhookServer

    def handle_error(self, *_: object) -> None:
        """The API server hangs up on a slow answer."""


class _Handler(BaseHTTPRequestHandler):
    timeout = 30

    def do_POST(self) -> None:
        webhook = self.server.webhook
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        webhook.requests.append(request := review.pop("request"))
        time.sleep(webhook.delay)
        status = {"message": "not by our policy", "code": webhook.code}
        response = {"uid": request["uid"], "allowed": webhook.allows(request), "status": status}
        if webhook.patch and request["object"]:
            response |= {
                "patchType": "JSONPatch",
                "patch": base64.b64encode(json.dumps(webhook.patch).encode()).decode(),
            }
        body = json.dumps(review | {"response": response}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


class _PoolingHandler(_Handler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True


class CatchAll:
    """Registered for the block, or from `install` to `remove`. By default nothing answers it."""

    def __init__(
        self,
        api: ApiServer,
        target: str | Object = "https://127.0.0.1:9",
        policy: str = "Fail",
        *,
        kinds: Sequence[str] = BOTH,
        resources: Sequence[str] = ("*/*",),
        timeout: int = 10,
    ) -> None:
        """`target` is a URL, or the reference to a Service."""
        self._api, self._kinds = api, kinds
        rule = {"operations": ["*"], "apiGroups": ["*"], "apiVersions": ["*"], "resources": list(resources)}
        authority = base64.b64encode(api.authority.certificate.read_bytes()).decode()
        self._webhook = {
            "name": NAME,
            "clientConfig": {"url" if isinstance(target, str) else "service": target, "caBundle": authority},
            "rules": [rule],
            "failurePolicy": policy,
            "timeoutSeconds": timeout,
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
        }

    def install(self) -> Self:
        """It is in force on return."""
        self._register([self._webhook])
        return self

    def remove(self) -> None:
        """It is no longer in force on return."""
        self._register([])
        for kind in self._kinds:
            self._api.request("DELETE", f"{ADMISSION}/{kind}/policy")

    def __enter__(self) -> Self:
        return self.install()

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _register(self, webhooks: list[Object]) -> None:
        """A marker, which fails one request at once, shows when the API server has taken in each change."""
        for kind in self._kinds:
            name = f"marker-{time.monotonic_ns()}.lab.example"
            marker = self._webhook | {
                "name": name,
                "clientConfig": {"url": "https://127.0.0.1:9"},
                "rules": [self._webhook["rules"][0] | {"resources": ["configmaps"]}],
                "failurePolicy": "Fail",
                "objectSelector": {"matchLabels": {"marker": kind}},
            }
            unmarked = {"matchExpressions": [{"key": "marker", "operator": "DoesNotExist"}]}
            body = {
                "apiVersion": "admissionregistration.k8s.io/v1",
                "kind": ("Mutating" if kind == MUTATING else "Validating") + "WebhookConfiguration",
                "metadata": {"name": "policy"},
                "webhooks": [marker, *(each | {"objectSelector": unmarked} for each in webhooks)],
            }
            self._api.apply(f"{ADMISSION}/{kind}", body)
            eventually(lambda one=kind, marked=name: marked in self._refusal(one), 30)

    def _refusal(self, kind: str) -> str:
        with suppress(OSError):
            try:
                self._api.request(
                    "POST", _REGISTERED, {"metadata": {"name": "a", "labels": {"marker": kind}}}
                )
            except ApiError as error:
                return str(error)
        return ""
