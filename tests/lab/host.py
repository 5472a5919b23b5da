"""One machine, or one pod: a network namespace with its own /run and its own processes."""

import fcntl
import os
import re
import select
import shlex
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar
from unittest import mock

from . import netfilter, release
from .listeners import Caller
from .namespaces import Namespaces
from .process import Process
from .product import Sidecar
from .programs import PATH, LabError, find
from .waiting import eventually
from .warm_start import WarmStart

Argument = str | int | Path
Environment = Mapping[str, Argument]

_KUBERNETES = re.compile(r"kube-.*|kubectl|kubelet|etcd|helm|kustomize|containerd|ctr")
_MOUNTS = "mount -n -t tmpfs -o mode=755 tmpfs /run\nmount -n -t sysfs sysfs /sys"
# A new namespace inherits these settings from the machine.
_NETWORK = """
for setting in ip_forward conf/all/rp_filter conf/default/rp_filter; do
    echo 0 > /proc/sys/net/ipv4/$setting
done
# Or a link-local address would come a second after its link, and wake the product in mid-test.
echo 0 > /proc/sys/net/ipv6/conf/default/accept_dad
ip link set lo up
"""


class Host(Caller):
    """Made by `Lab.host`. It starts with a loopback interface and no other."""

    variables: ClassVar[dict[str, Argument]] = {"LANG": "C.UTF-8"}  # of every program
    kubernetes_variables: ClassVar[dict[str, Argument]] = {}  # of Kubernetes's own, and containerd
    warm_start: ClassVar[WarmStart | None] = None

    def __init__(
        self, name: str, directory: Path, *, network_of: "Host | None" = None, mounts: str = _MOUNTS
    ) -> None:
        self.name = name
        self.directory = directory
        self.processes: list[Process] = []
        self.on_close: list[Callable[[], None]] = []
        self.version = release.DEFAULT  # of the product, for what is started from now on
        self._bin = directory / "bin"
        self._bin.mkdir(parents=True)
        self._path = f"{self._bin}{os.pathsep}{PATH}"
        self._legacy_writes = directory / "legacy-writes"
        self._legacy_writes.touch()
        for tool, script in netfilter.legacy_wrappers(self._legacy_writes):
            self.shim(tool, script)
        setup = f"{mounts}\nhostname {shlex.quote(name)}\n{'' if network_of else _NETWORK}"
        self.namespaces = Namespaces(setup, network_of.namespaces if network_of else None)

    def __repr__(self) -> str:
        return f"<Host {self.name}>"

    def close(self) -> None:
        for action in self.on_close:
            action()
        for process in self.processes:
            process.kill()
        self.namespaces.close()

    # Programs

    def run(
        self,
        *argv: Argument,
        input: str | bytes | None = None,
        check: bool = True,
        env: Environment | None = None,
        timeout: float = 60,
        cwd: Path | None = None,
    ) -> subprocess.CompletedProcess[str]:
        """Runs a program to its end. Bytes of output that are not UTF-8 come back as surrogates."""
        __tracebackhide__ = True
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        with self._popen(argv, env, cwd, **pipes) as popen:
            try:
                output = popen.communicate(None if input is None else os.fsencode(input), timeout)
            finally:
                popen.kill()
                popen.wait()
        words = [str(word) for word in argv]
        result = subprocess.CompletedProcess(words, popen.returncode, *map(os.fsdecode, output))
        return self._checked(result) if check else result

    def sh(self, script: str) -> str:
        """Runs a shell script that stops at its first failure, and gives its output."""
        return self.run("sh", "-ec", script).stdout

    def spawn(
        self,
        *argv: Argument,
        env: Environment | None = None,
        name: str | None = None,
        cwd: Path | None = None,
    ) -> Process:
        name = name or Path(str(argv[0])).name
        log = self.directory / f"{len(self.processes)}-{name}.log"
        with log.open("ab") as file:
            popen = self._popen(argv, env, cwd, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
        self.processes.append(Process(f"{self.name}/{name}", popen, log))
        return self.processes[-1]

    def shim(self, name: str, script: str) -> Path:
        """Puts a shell script first on this host's PATH. Unlink the result to take it away."""
        draft = self._bin / f".{name}"
        draft.write_text(f"#!/bin/sh\n{script}\n")
        draft.chmod(0o755)
        return draft.replace(self._bin / name)

    def file(self, path: str) -> Path:
        """A path by which we can reach one of the host's own files, such as those in its /run."""
        return Path(f"/proc/{self.namespaces.pid}/root{path}")

    def _popen(
        self, argv: tuple[Argument, ...], env: Environment | None, cwd: Path | None, **streams: object
    ) -> subprocess.Popen:
        words = [str(word) for word in argv]
        variables = self._environment(words[0], env)
        return self.namespaces.popen(words, cwd or self.directory, env=variables, **streams)

    def _environment(self, program: str, env: Environment | None = None) -> dict[str, str]:
        # Nothing is inherited: the user's KUBECONFIG and proxies must not reach the lab.
        variables = {"PATH": self._path, "HOME": self.directory, **self.variables}
        if _KUBERNETES.fullmatch(Path(program).name):
            variables |= self.kubernetes_variables
        variables |= env or {}
        return {name: str(value) for name, value in variables.items()}

    def _checked(self, result: subprocess.CompletedProcess[str]) -> subprocess.CompletedProcess[str]:
        __tracebackhide__ = True
        if result.returncode != 0:
            command, said = shlex.join(result.args), (result.stderr or result.stdout)[-4000:]
            raise LabError(f"{self.name}: `{command}` exited with {result.returncode}:\n{said}")
        return result

    # The product

    def program(self, name: str = "kubeletdnat") -> Path:
        """An entry point of the version that this host runs."""
        return release.scripts(self.version) / name

    def kubeletdnat(
        self, *args: Argument, check: bool = True, timeout: float = 60, **options: object
    ) -> subprocess.CompletedProcess[str]:
        """Runs one command of the product. With further options of `run`, it starts cold."""
        __tracebackhide__ = True
        argv = [str(word) for word in (self.program(), *args)]
        if options or self.version == release.OLD or not self.warm_start:
            return self.run(*argv, check=check, timeout=timeout, **options)
        result = self.warm_start.run(
            self.namespaces, argv, self._environment(argv[0]), self.directory, timeout
        )
        return self._checked(result) if check else result

    def sidecar(self, *args: Argument, env: Environment | None = None, port: int = 8090) -> Sidecar:
        """Starts `kubeletdnat run`. `port` is where the arguments make it serve its metrics."""
        return Sidecar(self, self.spawn(self.program(), "run", *args, env=env), port)

    def controller(self, *args: Argument, env: Environment | None = None, port: int = 8090) -> Sidecar:
        """Starts `kubeletdnat-controller`."""
        return Sidecar(self, self.spawn(self.program("kubeletdnat-controller"), *args, env=env), port)

    def patched_sidecar(self, patch: str, *args: Argument) -> Sidecar:
        """A ready sidecar in which the statements of `patch` ran first, with `loop` imported."""
        lines = "from kubeletdnat.controller import loop", patch, "import kubeletdnat.__main__"
        process = self.spawn(sys.executable, "-c", "\n".join(lines), "run", *args)
        return Sidecar(self, process, 8090).wait_ready()

    @contextmanager
    def writers_lock(self) -> Iterator[None]:
        """Waits for the product's writer here to finish, and keeps the next one waiting."""

        def take() -> bool:
            try:
                fcntl.flock(namespace, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            return True

        with open(f"/proc/{self.namespaces.pid}/ns/net", "rb") as namespace:
            eventually(take, 60)
            yield

    # The network

    @contextmanager
    def enter(self) -> Iterator["Host"]:
        """Puts the calling thread, and the threads and programs that it starts, on this host's network.

        Meanwhile the whole process has the host's PATH and xtables lock. To open a socket from several
        threads at once, use `socket` or `dial`.
        """
        lock = str(self.file("/run/xtables.lock"))
        with mock.patch.dict(os.environ, PATH=self._path, XTABLES_LOCKFILE=lock), self.namespaces.network():
            yield self

    def ip(self, commands: str) -> str:
        """Runs `ip` commands, one to a line, in one process."""
        # From our PID namespace, where `netns PID` can name another host.
        with self.namespaces.network():
            result = subprocess.run(
                [find("ip"), "-batch", "-"], input=commands + "\n", capture_output=True, text=True, timeout=60
            )
        if result.returncode != 0:
            raise LabError(f"{self.name}: ip: {result.stderr}{commands}")
        return result.stdout

    def nft(self, script: str) -> str:
        return self.run("nft", "-f", "-", input=script).stdout

    def sysctl(self, name: str, value: Argument | None = None) -> str:
        """Gives one of the host's `net.*` settings, after setting it if there is a value."""
        if not name.startswith("net."):
            raise LabError(f"{name} would belong to the whole machine")
        path = Path("/proc/sys", *name.split("."))
        with self.namespaces.network():
            if value is not None:
                path.write_text(str(value))
            return path.read_text().strip()

    def forward(self, on: bool = True) -> None:
        self.sysctl("net.ipv4.ip_forward", int(on))
        self.sysctl("net.ipv6.conf.all.forwarding", int(on))

    def socket(self, *args: int) -> socket.socket:
        with self.namespaces.network():
            return socket.socket(*args)

    def dial(self, address: str, port: int, timeout: float | None = 10) -> "socket.socket":
        with self.namespaces.network():
            return socket.create_connection((address, port), timeout)

    @contextmanager
    def naming_icmp(self) -> Iterator[None]:
        """Notes on a failure of the block which ICMP messages came meanwhile, and from whom."""
        with self.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP) as icmp:
            try:
                yield
            except OSError as error:
                while select.select([icmp], [], [], 0)[0]:
                    packet, (sender, _) = icmp.recvfrom(1500)
                    error.add_note(f"ICMP type {packet[20]}, code {packet[21]}, from {sender}")
                raise

    # Netfilter

    def netfilter(self) -> dict[str, str]:
        """What each backend holds, without counters or the lab's own tables. Empty backends are left out."""
        return netfilter.dump(self)

    def generation(self) -> int:
        """The kernel's count of nftables commits here, which includes those of iptables-nft."""
        return netfilter.generation(self)

    def writes(self) -> int:
        """A number that rises by one with each write to any backend, whoever makes it."""
        return self.generation() + len(self._legacy_writes.read_bytes().splitlines())
