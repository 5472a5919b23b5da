"""A gateway's own diagnosis, served through the tunnel. `kubectl exec` would need the path that is broken.

A replica sends one line, which is doctor's target or empty. The answer is the output of `doctor -o json`.
Or it sends a question mark and a Node's name, and gets the addresses that the gateway's DNS has for that.
"""

import logging
import re
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from chains.addresses import SOCKET_FAMILY, Address
from kubeletdnat.cluster.api.resolver import addresses_of

PORT = 7838  # of TCP, whatever WireGuard's own is
# A node's name, or an address and port.
_REQUEST = re.compile(rb"(\??[a-z0-9\[][-.:a-z0-9\]]{0,252})?\n")
_LONGEST_REQUEST, _LONGEST_ANSWER = 255, 1 << 16
_PATIENCE, _TIME_TO_DIAGNOSE = 3.0, 25.0
_INTERFACE_PERIOD = 2.0

log = logging.getLogger(__name__)


def serve(interface: str, flags: Sequence[str]) -> None:
    """One caller at a time, since a doctor takes as much memory as we do."""
    while True:
        if number := _number_of(interface):
            with socket.socket(SOCKET_FAMILY[6 if socket.has_dualstack_ipv6() else 4]) as listener:
                _listen(listener, interface)
                # A socket is bound to the interface's number, which changes when it is made anew.
                while _number_of(interface) == number:
                    with suppress(TimeoutError, ConnectionError), listener.accept()[0] as caller:
                        _answer(caller, flags)
        else:
            time.sleep(_INTERFACE_PERIOD)


def ask(interface: str, gateway: Address, target: str) -> bytes:
    """Raises OSError. What comes back is the hosted cluster's text."""
    with socket.socket(SOCKET_FAMILY[gateway.version]) as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.encode())
        connection.settimeout(_PATIENCE)
        connection.connect((str(gateway), PORT))
        connection.sendall(f"{target}\n".encode())
        connection.shutdown(socket.SHUT_WR)
        return _read(connection, _LONGEST_ANSWER, _TIME_TO_DIAGNOSE + _PATIENCE)


def look_up(interface: str, gateway: Address, name: str) -> list[str]:
    """Raises OSError."""
    return ask(interface, gateway, f"?{name.lower()}").decode("latin-1").split()


def _number_of(interface: str) -> int | None:
    try:
        return socket.if_nametoindex(interface)
    except OSError:
        return None


def _listen(listener: socket.socket, interface: str) -> None:
    if listener.family == socket.AF_INET6:
        listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.encode())
    # The fault may be an MTU black hole.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 512)
    listener.bind(("", PORT))
    listener.listen(4)
    listener.settimeout(_INTERFACE_PERIOD)


def _answer(caller: socket.socket, flags: Sequence[str]) -> None:
    if not (request := _REQUEST.fullmatch(_read(caller, _LONGEST_REQUEST, _PATIENCE))):
        return
    target = [request[1].decode()] if request[1] else []
    if target and target[0].startswith("?"):
        caller.sendall(" ".join(map(str, addresses_of(target[0][1:]))).encode())
        return
    log.info("a replica asks for our diagnosis", extra={"fields": {"target": "".join(target) or "all"}})
    # -P keeps the working directory out of the import path.
    command = [sys.executable, "-P", "-m", "kubeletdnat", "doctor", *target, *flags, "--output=json"]
    with suppress(subprocess.TimeoutExpired):
        doctor = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIME_TO_DIAGNOSE
        )
        caller.settimeout(_PATIENCE)
        caller.sendall(doctor.stdout[:_LONGEST_ANSWER])


def _read(connection: socket.socket, most: int, seconds: float) -> bytes:
    """Until the other side has no more to say."""
    deadline, data = time.monotonic() + seconds, b""
    while len(data) <= most:
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        connection.settimeout(left)
        if not (piece := connection.recv(most)):
            break
        data += piece
    return data
