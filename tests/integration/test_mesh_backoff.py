"""An API server that refuses our announcements is asked no more often than one that refuses a list."""

import http.client
import time
from itertools import pairwise

from tests.integration.scripted_api import ScriptedApi, failure, page, stream
from tests.lab import eventually, node
from tests.lab.mesh import Mesh


class RefusingApi(ScriptedApi):
    """Serves one Node, and refuses each write. `seen` holds the times of those, but for a board's."""

    refusal = failure(500)

    def serve(self, connection):
        with connection.makefile("rb") as reader:
            while line := reader.readline():
                reader.read(int(http.client.parse_headers(reader).get("Content-Length", 0)))
                if not line.startswith(b"GET"):
                    self.seen += [] if b"policies" in line else [time.monotonic()]
                    reply = self.refusal
                elif b"watch=" in line:
                    reply = stream(then=b"")
                else:
                    reply = page(1, *[node("worker", "198.51.100.11")] * (b"/nodes" in line))
                connection.sendall(b"".join(reply))


def test_a_refused_announcement_backs_off_however_often_it_is_prompted(lab):
    mesh = Mesh(lab)
    cases = [
        # The least of each pause. The backoff's ceiling doubles from half a second.
        (mesh.add_worker("worker"), failure(429, "Retry-After: 3"), [3, 3]),
        (mesh.add_replica("forbidden"), failure(403), [0.25, 0.5, 1, 2]),
        (mesh.add_replica("failing"), failure(503), [0.25, 0.5, 1, 2]),
    ]
    servers = []
    for machine, refusal, _ in cases:
        servers.append(server := RefusingApi(lab, machine.host))
        server.refusal = refusal
        machine.start("--kubeconfig", server.kubeconfig, "--endpoint", "auto")

    def prompt_and_count(server):
        for state in ("add", "delete"):
            server.host.ip(f"address {state} 192.0.2.1/32 dev eth0")
        return len(server.seen)

    for server, (*_, least) in zip(servers, cases, strict=True):
        eventually(lambda one=server, floors=least: prompt_and_count(one) > len(floors), 60)
        pauses = [later - earlier for earlier, later in pairwise(server.seen)]
        assert all(pause >= floor for pause, floor in zip(pauses, least, strict=False)), pauses
