"""The API server where it is in life, in a replica's pod, and the tenant's webhooks behind the tunnel."""

import base64
import http.client
import json
import re
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager

from tests.lab import ApiError, ApiServer, Host, Lab, find
from tests.lab.addresses import API_SERVER
from tests.lab.etcd import Etcd
from tests.lab.mesh import LEASES, Replica
from tests.lab.nodes import Object
from tests.lab.webhooks import CatchAll, WebhookServer

_FRONT = """
add table ip lab_front
delete table ip lab_front
table ip lab_front {{
    chain members {{ type nat hook prerouting priority dstnat; {0}; }}
    chain ourselves {{ type nat hook output priority -100; {0}; }}
    chain hide {{ type nat hook postrouting priority srcnat; ct status dnat masquerade; }}
}}
"""
_CUT = """
table inet lab_cut { chain passing { type filter hook forward priority 0
    tcp dport 6443 reject with tcp reset; }; }
"""
_PROBE = "soak-probe"


class Store(Etcd):
    url, listen_url = f"http://{API_SERVER}:2379", "http://0.0.0.0:2379"

    def advance(self, writes: int) -> int:
        """Gives the revision after so many writes."""
        entry = {"key": base64.b64encode(b"/lab/busy").decode()}
        return int(self._call("kv/put", entry, writes)["header"]["revision"])

    @contextmanager
    def full(self) -> Iterator[None]:
        """The alarm of an exceeded quota. It serves reads and deletions, and no other write."""
        alarm = {"alarm": "NOSPACE", "memberID": self._call("maintenance/status", {})["header"]["member_id"]}
        self._call("maintenance/alarm", alarm | {"action": "ACTIVATE"})
        yield
        self._call("maintenance/alarm", alarm | {"action": "DEACTIVATE"})

    def _call(self, method: str, body: Object, times: int = 1) -> Object:
        with closing(http.client.HTTPConnection("127.0.0.1", 2379)) as connection:
            connection.sock = self.host.dial("127.0.0.1", 2379)
            connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for _ in range(times):
                connection.request("POST", f"/v3/{method}", json.dumps(body).encode())
                answer = json.load(connection.getresponse())
        return answer


class ApiInReplica(ApiServer):
    """Its `host` has etcd, and the address that all dial. The server runs in its `home`, and ends with it."""

    etcd: Store
    home: Replica | None = None

    def __init__(self, lab: Lab) -> None:
        front = lab.host("api")
        super().__init__(front, etcd=Store(front, front.directory))

    def _set_up(self) -> None:
        self.host.ip(f"address replace {self.address} dev lo")
        self.host.forward()

    def move(self, home: Replica) -> None:
        self.home = home
        address = re.search(r"inet ([\d.]+)", home.host.ip("address show dev api0"))[1]
        self.host.nft(_FRONT.format(f"ip daddr {self.address} tcp dport {self.port} dnat to {address}"))

    def start(self) -> None:
        self.process = self.home.host.spawn(find("kube-apiserver"), *self.flags, env={"GOGC": 400})
        self.process.wait_until(self.ready, timeout=120)

    def evict(self) -> None:
        self.stop()
        self.host.nft("delete table ip lab_front\n")
        self.home = None

    @contextmanager
    def cut_off(self) -> Iterator[None]:
        self.host.nft(_CUT)
        yield
        self.host.nft("delete table inet lab_cut\n")


class Policy:
    """A mutating and a validating webhook on every write, served by a pod of the hosted cluster."""

    def __init__(self, lab: Lab, api: ApiServer, pod: Host, address: str, *, is_service: bool) -> None:
        self._api, self._pod, self._names = api, pod, [address, "policy.default.svc"]
        self.serve()
        lab.defer(lambda: self.server.close())
        port = self.server.port
        self._target: str | Object = f"https://{address}:{port}"
        if is_service:
            self._target = {"namespace": "default", "name": "policy", "port": port}
            service = {
                "metadata": {"name": "policy"},
                "spec": {"clusterIP": address, "ports": [{"port": port}]},
            }
            api.request("POST", "/api/v1/namespaces/default/services", service)

    def serve(self) -> None:
        self.server = WebhookServer(self._api, self._pod, self._names)

    def install(self, failure_policy: str) -> None:
        CatchAll(self._api, self._target, failure_policy).install()

    def trouble(self) -> str | None:
        """Why a Lease cannot be written with the consent of both webhooks."""
        self.server.requests.clear()
        try:
            self._api.request("POST", f"{LEASES}?dryRun=All", {"metadata": {"name": _PROBE}})
        except ApiError as error:
            return f"a write is refused: {error}"
        if sum(request.get("name") == _PROBE for request in self.server.requests) != 2:
            return "a write got past a webhook"
        return None
