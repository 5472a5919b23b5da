"""A real API server in a replica, whose clients make it call a slow webhook back to back."""

import json
import threading
from contextlib import closing
from typing import Self

from .apiserver import ApiServer
from .gateways import Gateways
from .webhooks import VALIDATING, CatchAll, WebhookServer

_CLIENTS, _DELAY = 4, 0.05


class BusyWebhook:
    """For the block. The API server pools its connections to the webhook, which is behind a Service."""

    def __init__(self, world: Gateways) -> None:
        self.calls, self.failures = 0, list[str]()
        replica, worker = world.replicas[0], world.workers[0]
        self._api, address = ApiServer(replica.host, address=replica.address), world.services(worker)[0]
        self._server = WebhookServer(self._api, worker.pod, [address], pools=True)
        self._server.delay = _DELAY
        target = f"https://{address}:{self._server.port}"
        CatchAll(self._api, target, kinds=[VALIDATING], resources=["secrets"]).install()
        self._is_over = threading.Event()
        self._clients = [threading.Thread(target=self._keep_calling, daemon=True) for _ in range(_CLIENTS)]

    def __enter__(self) -> Self:
        for client in self._clients:
            client.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        for client in self._clients:
            client.join(30)
        self._server.close()

    def _keep_calling(self) -> None:
        path, body = "/api/v1/namespaces/default/secrets?dryRun=All", json.dumps({"metadata": {"name": "a"}})
        with closing(self._api.connection()) as connection:
            while not self._is_over.is_set():
                connection.request("POST", path, body, {"Content-Type": "application/json"})
                response = connection.getresponse()
                text, self.calls = response.read().decode(), self.calls + 1
                self._server.requests.clear()
                if response.status != 201:
                    self.failures.append(text)
