"""The sidecar's side of the egress socket: it listens, keeps a relay running, and feeds that the plan."""

import json
import logging
import os
import pickle
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NoReturn

from kubeletdnat.egress import protocol
from kubeletdnat.errors import FailureLog, InputError
from kubeletdnat.host.scheduling import batched
from kubeletdnat.plan.desired import Desired
from kubeletdnat.plan.ways import Entry, Key, Outlook

_BACKLOG = 4096  # the API server does not wait for room
_LOOK_PERIOD, _PATIENCE, _RESTART_PAUSE = 10.0, 20.0, 0.2
# The relay reads a part in under a millisecond.
_ENTRIES_IN_A_PART = 100


class Keeper:
    def __init__(self, path: str, interface: str, desired: Desired) -> None:
        """From now on calls queue at the socket, also while a relay is being replaced."""
        self._path, self._interface, self._listener = path, interface, _listen(Path(path))
        self._lock, self._news = threading.Lock(), os.eventfd(0, os.EFD_CLOEXEC)
        self._desired = desired
        self._unsent: dict[Key, Entry | None] = {}
        self._refusals = FailureLog("the egress socket refused a call", repeat=600)

    def follow(self, desired: Desired) -> None:
        """For the loop, with each new plan."""
        with self._lock:
            is_news = desired.delta.ways or desired.outlook != self._desired.outlook
            self._desired = desired
            self._unsent.update(desired.delta.ways)
        if is_news:
            os.eventfd_write(self._news, 1)

    def run(self, on_failure: Callable[[], None], alive: Callable[[float], None]) -> NoReturn:
        failures = FailureLog("the relay failed; starting another", level=logging.ERROR, repeat=60)
        while True:
            feed, fed = socket.socketpair()
            with feed:
                with fed, batched():
                    relay = self._start(fed)
                try:
                    self._keep_feeding(feed, alive)
                except OSError as error:
                    failures.failed(error)
                    on_failure()
                finally:
                    relay.kill()
                    relay.wait()
            time.sleep(_RESTART_PAUSE)

    def _start(self, fed: socket.socket) -> subprocess.Popen[bytes]:
        handed = self._listener.fileno(), fed.fileno()
        # -P keeps the working directory out of the import path.
        command = [sys.executable, "-P", "-m", "kubeletdnat.egress.relay", *map(str, handed), self._interface]
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=handed, start_new_session=True)

    def _keep_feeding(self, feed: socket.socket, alive: Callable[[float], None]) -> NoReturn:
        feed.settimeout(_PATIENCE)
        with self._lock:
            desired, self._unsent = self._desired, {}
        _send(feed, desired.ways, desired.outlook)
        next_look, last_refusal = time.monotonic() + _LOOK_PERIOD, ""
        while True:
            alive(_LOOK_PERIOD + 3 * _PATIENCE)
            ready, _, _ = select.select(
                [feed.fileno(), self._news], [], [], max(0, next_look - time.monotonic())
            )
            if feed.fileno() in ready:
                raise ConnectionError("it has ended, and with it its streams")
            if ready:
                os.eventfd_read(self._news)
                with self._lock:
                    desired, changes, self._unsent = self._desired, self._unsent, {}
                _send(feed, changes, desired.outlook)
            if next_look <= time.monotonic():
                next_look = time.monotonic() + _LOOK_PERIOD
                if (refusal := self._look()) not in ("", last_refusal):
                    self._refusals.failed(last_refusal := refusal)

    def _look(self) -> str:
        """Raises if the relay hangs. Returns its last refusal."""
        try:
            tally = protocol.read_tally(self._path, _PATIENCE)
        except (FileNotFoundError, ConnectionRefusedError):  # somebody has deleted the socket
            self._listener.close()
            self._listener = _bind(Path(self._path))
            raise
        except BlockingIOError:  # its queue is full
            return ""
        return tally["last_refusal"] if tally else ""


def selector_path(path: str) -> str:
    return f"{path}.yaml"


def _send(feed: socket.socket, changes: Mapping[Key, Entry | None], outlook: Outlook) -> None:
    entries, is_last = iter(changes.items()), False
    while not is_last:
        part = dict(islice(entries, _ENTRIES_IN_A_PART))
        is_last = len(part) < _ENTRIES_IN_A_PART
        message = pickle.dumps((part, outlook if is_last else None))
        feed.sendall(len(message).to_bytes(4) + message)


def _listen(path: Path) -> socket.socket:
    try:
        if path.exists() and not path.is_socket():
            raise InputError(f"--egress-socket {path} is there already, and is no socket")
        with suppress(FileNotFoundError, ConnectionRefusedError), socket.socket(socket.AF_UNIX) as probe:
            probe.connect(str(path))
            raise InputError(f"another program serves --egress-socket {path}")
        return _bind(path)
    except OSError as error:
        raise InputError(f"cannot listen on --egress-socket {path}: {error.strerror}") from None


def _bind(path: Path) -> socket.socket:
    """Beside it goes the API server's --egress-selector-config-file, so that nobody has to write one."""
    transport = {"uds": {"udsName": str(path.absolute())}}
    selector = {
        "apiVersion": "apiserver.k8s.io/v1beta1",
        "kind": "EgressSelectorConfiguration",
        "egressSelections": [
            {"name": "cluster", "connection": {"proxyProtocol": "HTTPConnect", "transport": transport}}
        ],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    (draft := Path(f"{path}.new")).write_text(json.dumps(selector, indent=2) + "\n")
    draft.chmod(0o644)
    draft.replace(selector_path(str(path)))
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    path.chmod(0o666)  # the API server is another user. Whoever has the volume may call
    listener.listen(_BACKLOG)
    return listener
