"""The product under test, seen from outside: its endpoints, its logs and its process."""

import http.client
import json
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from .process import Process

if TYPE_CHECKING:
    from .host import Host


class Metrics:
    """One scrape."""

    def __init__(self, text: str) -> None:
        self.text = text

    @cached_property
    def samples(self) -> list[Sample]:
        return _parse(self.text)

    def __getitem__(self, name: str) -> float:
        return self.value(name)

    def __contains__(self, name: str) -> bool:
        return any(sample.name == name for sample in self.samples)

    def value(self, name: str, /, **labels: str) -> float:
        """The sum of the series that have these labels. No such series is an error, never a zero."""
        # Parsing them all would be most of a wait's CPU time.
        samples = _parse("".join(line for line in self.text.splitlines(True) if line.startswith(name)))
        values = [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]
        if not values:
            raise KeyError(f"no series {name} {labels or ''}")
        return sum(values)


def _parse(text: str) -> list[Sample]:
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


class Sidecar:
    """A running `kubeletdnat run` or `kubeletdnat-controller`, from `Host.sidecar` or `Host.controller`."""

    def __init__(self, host: "Host", process: Process, port: int) -> None:
        self.host = host
        self.process = process
        self.pid = process.pid
        self.port = port

    def get(self, path: str) -> tuple[int, str]:
        """The status and body of one of its endpoints."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.sock = self.host.dial("127.0.0.1", self.port)
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def ready(self) -> bool:
        try:
            return self.get("/readyz")[0] == 200
        except OSError:
            return False

    def wait_ready(self, timeout: float = 60) -> Self:
        self.process.wait_until(self.ready, timeout)
        return self

    def metrics(self) -> Metrics:
        status, text = self.get("/metrics")
        assert status == 200, text
        return Metrics(text)

    def logs(self, **fields: object) -> list[dict[str, Any]]:
        """The records so far that have these fields. A line that is not JSON is a failure."""
        output = self.process.output()
        try:
            records = [json.loads(line) for line in output.split("\n")[:-1]]
        except ValueError:
            raise AssertionError(f"{self.process.name} wrote something other than JSON:\n{output}") from None
        return [record for record in records if fields.items() <= record.items()]

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Freezes it between writes. Within one it would keep the lock, and its tools would run on."""
        with ExitStack() as pause:
            with self.host.writers_lock():
                pause.enter_context(self.process.paused())
            yield

    def stop(self, timeout: float = 10) -> int:
        return self.process.stop(timeout)

    def kill(self) -> None:
        self.process.kill()
