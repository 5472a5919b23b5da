"""wireguard-go, for a kernel without WireGuard. It outlives us on purpose: traffic flows while we restart."""

import contextlib
import fcntl
import os
import signal
import socket
import struct
import subprocess
import time
from collections.abc import Iterator

from chains.errors import KernelError, UnavailableError
from chains.process import Output, find_tool, run_tool
from kubeletdnat.host.netlink import Netlink
from kubeletdnat.host.scheduling import batched

_START_SECONDS = 15.0
_ANSWER_SECONDS = 10.0  # it may be busy with handshakes, on a tenth of a core
_CREDENTIALS = struct.Struct("=iII")  # process, user and group
_TUNSETIFF, _TUNSETPERSIST, _TUN_WITHOUT_PACKET_INFO = 0x400454CA, 0x400454CB, 0x1001
# It takes 64 KiB for each packet in flight, and Go would keep as much again as garbage.
_GARBAGE_PERCENT = "25"
# As `--version` gives them. Debian 13's calls itself the first, and our image's adds a suffix.
_CONFUSE_FAMILIES = {"v0.0.20230223", "v0.0.20250522"}


class WireguardGo:
    """The process behind one interface, whether we started it or an earlier agent did."""

    def __init__(self, interface: str, netlink: Netlink) -> None:
        self._interface, self._netlink = interface, netlink
        self._child: subprocess.Popen[bytes] | None = None

    def start(self, *, carries_pods: bool) -> None:
        if not (tool := find_tool("wireguard-go")):
            raise UnavailableError("the kernel has no WireGuard, and wireguard-go is not installed")
        self._reap()
        with open(os.memfd_create("wireguard-go", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "w+b") as said:
            try:
                with batched():
                    self._child = child = subprocess.Popen(
                        [tool, "--foreground", self._interface],
                        stdin=subprocess.DEVNULL,
                        stdout=said,
                        stderr=said,
                        start_new_session=True,
                        env=_environment(carries_pods),
                    )
            except OSError as error:
                raise KernelError(f"cannot run wireguard-go: {error.strerror}") from error
            deadline = time.monotonic() + _START_SECONDS
            while child.poll() is None and time.monotonic() < deadline:
                if self._netlink.link(self._interface) and self.answers():
                    said.truncate(0)
                    fcntl.fcntl(said, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW)  # nobody reads on
                    return
                time.sleep(0.02)
            self._reap()
            said.seek(0)
            output = Output(child.returncode, "", said.read().decode(errors="replace"))
        raise KernelError(
            f"wireguard-go did not start: {output.complaint()} (it needs /dev/net/tun and a writable /run)"
        )

    def answers(self) -> bool:
        """Asked without `wg`, whose failure says nothing about the tunnel."""
        try:
            with self._connect() as control:
                if _is_elsewhere(_listener(control)):
                    return False
                control.sendall(b"set=1\n\n")  # sets nothing
                return control.recv(64).startswith(b"errno=")
        except (FileNotFoundError, ConnectionError, TimeoutError, BlockingIOError):
            return False
        except OSError as error:
            raise KernelError(f"cannot ask wireguard-go: {error.strerror}") from error

    def kill(self) -> None:
        with contextlib.suppress(OSError), self._connect() as control:
            if (pid := _listener(control)) and _shares_our_network(pid):
                os.kill(pid, signal.SIGKILL)
        self._reap()

    def make_link(self, alias: str) -> None:
        """One that outlives the process: conntrack forgets all that it masqueraded on a link that goes."""
        request = struct.pack("16sH22x", self._interface.encode(), _TUN_WITHOUT_PACKET_INFO)
        # If this fails, so will wireguard-go, which says why.
        with contextlib.suppress(OSError), open("/dev/net/tun", "r+b", buffering=0) as tun:
            fcntl.ioctl(tun, _TUNSETIFF, request)
            # First, so that we never leave a link that is not known as ours.
            if link := self._netlink.link(self._interface):
                self._netlink.set_link(link, ifalias=alias)
            fcntl.ioctl(tun, _TUNSETPERSIST, 1)

    @contextlib.contextmanager
    def _connect(self) -> Iterator[socket.socket]:
        with socket.socket(socket.AF_UNIX) as control:
            control.settimeout(_ANSWER_SECONDS)
            control.connect(f"/var/run/wireguard/{self._interface}.sock")
            yield control

    def _reap(self) -> None:
        if self._child:
            self._child.kill()
            self._child.wait()
            self._child = None


def confuses_families() -> bool:
    """Whether the installed one, after a packet to an IPv4 endpoint, misaddresses the next to an IPv6 one."""
    tool = find_tool("wireguard-go")
    return tool is not None and not _CONFUSE_FAMILIES.isdisjoint(run_tool([tool, "--version"]).stdout.split())


def _environment(carries_pods: bool) -> dict[str, str]:
    # On one core it spends less on each byte, and one cluster's download cannot take a whole seed node.
    limits = {"GOMEMLIMIT": "", "GOMAXPROCS": "" if carries_pods else "1"}
    chosen = {name: os.environ.get(name, default) for name, default in limits.items()}
    return {"WG_PROCESS_FOREGROUND": "1", "LOG_LEVEL": "error", "GOGC": _GARBAGE_PERCENT, **chosen}


def _listener(control: socket.socket) -> int:
    """The process at the other end, or 0 if it is in another container."""
    credentials = control.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(credentials)[0])


def _shares_our_network(pid: int) -> bool:
    return os.path.samefile(f"/proc/{pid}/ns/net", "/proc/thread-self/ns/net")


def _is_elsewhere(pid: int) -> bool:
    """The socket is named for the interface alone, so it may be that of another network namespace."""
    try:
        return not _shares_our_network(pid)
    except OSError:
        return False
