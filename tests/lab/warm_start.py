"""One-shot commands without their imports, which are most of a short run's time.

Each is still a process of its own, in all of its host's namespaces.
"""

import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile

from .namespaces import Namespaces
from .programs import LabError


class WarmStart:
    """Thread-safe. Its server ends when we do."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("fork_server.py")],
                stdin=theirs,
                stdout=subprocess.DEVNULL,
                env=variables,
                start_new_session=True,
            )

    def close(self) -> None:
        self._requests.close()
        self._server.wait(30)

    def run(
        self, namespaces: Namespaces, argv: list[str], env: Mapping[str, str], cwd: Path, timeout: float
    ) -> subprocess.CompletedProcess[str]:
        request = json.dumps({"argv": argv, "env": env, "cwd": str(cwd), "timeout": timeout}).encode()
        with ExitStack() as stack:
            streams = [stack.enter_context(TemporaryFile()) for _ in range(3)]
            ours, theirs = map(stack.enter_context, socket.socketpair())
            with theirs, namespaces.opened() as places:
                descriptors = [each.fileno() for each in (*streams, theirs, *places)]
                socket.send_fds(self._requests, [request], descriptors)
            status = ours.recv(16)
            stdout, stderr = (os.fsdecode(Path(f"/dev/fd/{n}").read_bytes()) for n in descriptors[1:3])
        if not status:
            raise LabError(f"the fork server failed: {stderr}")
        if int(status) == -signal.SIGALRM:
            raise subprocess.TimeoutExpired(argv, timeout, stdout, stderr)
        return subprocess.CompletedProcess(argv, int(status), stdout, stderr)
