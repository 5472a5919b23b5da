"""Pods, and the kubectl commands that need the API server to reach a kubelet."""

import http.client
import re
import subprocess
from contextlib import closing

from . import busybox
from .apiserver import ApiServer
from .nodes import Object
from .process import Process

HELLO_PORT = 8080


def hello(name: str) -> Object:
    """A pod that logs `tick 1`, `tick 2` and so on, five a second, and serves its name over HTTP."""
    script = f"""
        mkdir /www; hostname > /www/index.html; httpd -p {HELLO_PORT} -h /www
        while echo tick $((ticks += 1)); do sleep 0.2; done
    """
    container = {"name": "hello", "image": busybox.IMAGE, "command": ["sh", "-ec", script]}
    return {
        "metadata": {"name": name},
        "spec": {"containers": [container], "terminationGracePeriodSeconds": 0},
    }


class Pod:
    """Made by `Kubelet.run_pod`."""

    def __init__(self, api: ApiServer, node: str, name: str, manifest: Object) -> None:
        self.api = api
        self.name = name
        namespace = manifest.get("metadata", {}).get("namespace", "default")
        self._reference = [f"--namespace={namespace}", name]
        pods = f"/api/v1/namespaces/{namespace}/pods"
        self._path = f"{pods}/{name}"
        # There is no scheduler to choose a node.
        spec = {**manifest["spec"], "nodeName": node}
        api.request("POST", pods, {"metadata": {**manifest.get("metadata", {}), "name": name}, "spec": spec})

    def status(self) -> Object:
        return self.api.request("GET", self._path)["status"]

    def ready(self) -> bool:
        conditions = self.status().get("conditions", [])
        return any(c["type"] == "Ready" and c["status"] == "True" for c in conditions)

    @property
    def address(self) -> str:
        return self.status()["podIP"]

    def delete(self) -> None:
        self.api.request("DELETE", f"{self._path}?gracePeriodSeconds=0")

    def exec(
        self, *command: str, container: str | None = None, check: bool = True
    ) -> subprocess.CompletedProcess[str]:
        """`kubectl exec`, for which the API server dials the kubelet afresh."""
        return self.api.kubectl("exec", *self._select(container), "--", *command, check=check)

    def logs(self, container: str | None = None, check: bool = True) -> subprocess.CompletedProcess[str]:
        """`kubectl logs`. It may reuse a pooled connection, and so work after its rule has gone."""
        return self.api.kubectl("logs", *self._select(container), check=check)

    def follow_logs(self, container: str | None = None) -> Process:
        return self.api.spawn_kubectl("logs", "--follow", *self._select(container))

    def fetch(self, port: int = HELLO_PORT, path: str = "/") -> str:
        """The body of an HTTP GET through `kubectl port-forward`. A `LabError` if that cannot start."""
        forward = self.api.spawn_kubectl("port-forward", "--address=127.0.0.1", *self._reference, f":{port}")
        try:
            forward.wait_for_output("Forwarding from")
            local = int(re.search(r"127\.0\.0\.1:(\d+)", forward.output())[1])
            with closing(http.client.HTTPConnection("127.0.0.1", local)) as connection:
                connection.sock = self.api.host.dial("127.0.0.1", local)
                connection.request("GET", path)
                return connection.getresponse().read().decode()
        finally:
            forward.kill()

    def _select(self, container: str | None) -> list[str]:
        return [*self._reference, *([f"--container={container}"] if container else [])]
