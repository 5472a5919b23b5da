"""Anonymous namespaces that last as long as a pipe from this process stays open."""

import ctypes
import os
import subprocess
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, BinaryIO

from .programs import PATH, LabError, find

_libc = ctypes.CDLL(None, use_errno=True)
_CLONE_FS = 0x200
_KINDS = "net", "uts", "pid_for_children", "mnt"


class Namespaces:
    """Network, mount, UTS and PID namespaces, prepared by a shell script.

    Their first process waits on the pipe. However we end, SIGKILL included, the pipe closes, that process
    exits, and the kernel kills all the others.
    """

    def __init__(self, setup: str, network_of: "Namespaces | None" = None) -> None:
        unshare = [find("unshare"), "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        if network_of:
            unshare = [find("nsenter"), f"--target={network_of.pid}", "--net", *unshare]
        else:
            unshare.append("--net")
        # The shell stays behind `cat` because a waiting shell reaps orphans.
        self._holder = subprocess.Popen(
            [*unshare, "sh", "-ec", f"{setup}\necho ready; cat; exit"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={"PATH": PATH},
            start_new_session=True,
            text=True,
        )
        self.pid = self._holder.pid
        said = self._holder.stdout.readline()
        if said != "ready\n":
            said += self._holder.communicate(timeout=10)[0]
            raise LabError(f"cannot make a host (the lab needs root or `unshare -Urnm`): {said.strip()}")

    @contextmanager
    def network(self) -> Iterator[None]:
        """Moves the calling thread into the network namespace, and back."""
        with open("/proc/thread-self/ns/net", "rb") as home:
            with self._open("net") as namespace:
                _join(namespace)
            try:
                yield
            finally:
                _join(home)

    @contextmanager
    def opened(self) -> Iterator[list[BinaryIO]]:
        """All of them, for a thread or a process to join."""
        with ExitStack() as stack:
            yield [stack.enter_context(self._open(kind)) for kind in _KINDS]

    def popen(self, argv: Sequence[str], cwd: os.PathLike[str] | str, **options: Any) -> subprocess.Popen:
        """Starts a program in all the namespaces, as our direct child."""

        def start() -> subprocess.Popen:
            _check(_libc.unshare(_CLONE_FS))  # or the thread could not have mounts of its own
            with self.opened() as namespaces:
                for namespace in namespaces:
                    _join(namespace)
            return subprocess.Popen(argv, cwd=cwd, start_new_session=True, **options)

        # A thread cannot come back from all that, so a disposable one goes.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(start).result()

    def close(self) -> None:
        """Kills whatever is still inside. Our own children there must have been reaped."""
        if self._holder.returncode is None:
            self._holder.communicate(timeout=30)

    def _open(self, kind: str) -> BinaryIO:
        if self._holder.returncode is not None:
            raise LabError("this host has been closed")
        return open(f"/proc/{self.pid}/ns/{kind}", "rb")


def _join(namespace: BinaryIO) -> None:
    _check(_libc.setns(namespace.fileno(), 0))


def _check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), f"cannot change namespaces: {os.strerror(ctypes.get_errno())}")
