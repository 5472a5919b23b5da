"""Loads the product once, and forks a run of it for each request on stdin. `warm_start` is the client."""

import ctypes
import gc
import importlib
import json
import os
import signal
import socket
import sys
from typing import Any, NoReturn

_COMMANDS = "cleanup", "doctor", "plan", "prepare", "reconcile", "render", "status"
_LOADED_LATE = "kubeletdnat.cluster.api.client", "kubeletdnat.cluster.files", "rich.console", "rich.progress"


def serve() -> None:
    for name in (*(f"kubeletdnat.cli.{command}" for command in ("main", *_COMMANDS)), *_LOADED_LATE):
        importlib.import_module(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests = socket.socket(fileno=os.dup(0))
    while True:
        message, descriptors, *_ = socket.recv_fds(requests, 1 << 20, 16)
        if not message:
            return
        if os.fork() == 0:
            requests.close()
            _supervise(json.loads(message), descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _supervise(request: dict[str, Any], descriptors: list[int]) -> NoReturn:
    """It takes a second fork to enter a PID namespace."""
    stdin, stdout, stderr, status, *namespaces = descriptors
    for number, stream in enumerate((stdin, stdout, stderr)):
        os.dup2(stream, number)
    for namespace in namespaces:
        if ctypes.CDLL(None).setns(namespace, 0) != 0:
            raise OSError("cannot change namespaces")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if pid := os.fork():
        os.write(status, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)

    for descriptor in descriptors:
        os.close(descriptor)
    os.setsid()
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.argv = request["argv"]
    signal.setitimer(signal.ITIMER_REAL, request["timeout"])
    sys.exit(sys.modules["kubeletdnat.cli.main"].main())


if __name__ == "__main__":
    serve()
