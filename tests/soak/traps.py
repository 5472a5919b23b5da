"""Killing a controller while it writes. A write is too short to hit by timing, so the write itself fires."""

import fcntl
import os
import shlex
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from random import Random

from tests.lab import find

from .end import End

_NETLINK_NETFILTER = 12
_NFTABLES_GROUP = 1 << (7 - 1)

# The trap file holds a pause, and how many lines to drop from the end of the input.
_RESTORE = """
if [ -e {trap} ]; then
    read -r pause dropped < {trap}
    rm {trap}
    script=$(cat)
    kill -KILL $PPID
    sleep "$pause"
    printf '%s\\n' "$script" | head -n "-$dropped" | {tool} "$@"
    exit
fi
exec {tool} "$@"
"""


def install(end: End) -> None:
    """Call before the controller starts, since it looks its tools up once."""
    if end.backend != "nftables":
        for program in ("iptables", "ip6tables"):
            name = f"{program}-{end.backend.removeprefix('iptables-')}-restore"
            end.host.shim(name, _RESTORE.format(trap=shlex.quote(str(_trap(end))), tool=find(name)))


@contextmanager
def armed(end: End, random: Random) -> Iterator[str]:
    """The controller's next write kills it. Gives the manner."""
    if end.backend == "nftables" or (end.backend == "iptables-nft" and random.random() < 0.3):
        # The kernel announces a transaction from within the call that commits it, and signals the owner.
        with end.host.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER) as events:
            events.bind((0, _NFTABLES_GROUP))
            fcntl.fcntl(events, fcntl.F_SETOWN, end.sidecar.pid)
            fcntl.fcntl(events, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(events, fcntl.F_SETFL, os.O_ASYNC)
            yield "inside the commit"
        return
    pause, dropped, manner = random.choice(
        [
            (0, 2, "with the restore's input cut short"),
            (0, 0, "with the restore left to finish"),
            (1.5, 0, "with the restore finishing 1.5 s later"),
        ]
    )
    draft = _trap(end).with_suffix(".draft")
    draft.write_text(f"{pause} {dropped}\n")
    draft.replace(_trap(end))
    yield manner


def _trap(end: End) -> Path:
    return end.host.directory / "trap"
