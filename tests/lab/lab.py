"""The owner of everything that a test starts."""

import subprocess
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar, Self

from .addresses import KUBELET_PORT
from .host import Host
from .listeners import Listeners
from .process import Process

# Waits for its input to close. It tries again because dying processes may still be writing.
_JANITOR = 'cat; for attempt in 1 2 3 4 5; do rm -rf "$0" && break; sleep 1; done'


class Lab:
    """A temporary directory and some hosts. They go when the block ends, or when this process does."""

    open: ClassVar[list["Lab"]] = []

    def __enter__(self) -> Self:
        self.directory = Path(tempfile.mkdtemp(prefix="kubeletdnat-lab-"))
        self.hosts: list[Host] = []
        self._cleanup = ExitStack()
        janitor = subprocess.Popen(
            ["sh", "-c", _JANITOR, self.directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.defer(lambda: janitor.communicate(timeout=60))
        Lab.open.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        Lab.open.remove(self)
        self._cleanup.close()

    def defer(self, action: Callable[[], object]) -> None:
        """Runs the action when the lab ends, before the end of all that was made earlier."""
        self._cleanup.callback(action)

    def host(self, name: str, **options: Any) -> Host:
        """A new host. With `network_of=other` it is like a second container in the other's pod."""
        host = Host(name, self.directory / f"{len(self.hosts)}-{name}", **options)
        self.hosts.append(host)
        self.defer(host.close)
        return host

    def listeners(self, host: Host, name: str | None = None, port: int = KUBELET_PORT) -> Listeners:
        """Answers on every address of the host."""
        listeners = Listeners(host, name)
        self.defer(listeners.close)
        listeners.listen(port)
        return listeners

    def processes(self) -> list[Process]:
        return [process for host in self.hosts for process in host.processes]
