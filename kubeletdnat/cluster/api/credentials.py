"""Credentials. One from an exec plugin is kept until it expires or is turned down."""

import math
import os
import subprocess
import threading
import time
from dataclasses import dataclass
from datetime import datetime

import msgspec

from chains.process import communicate
from kubeletdnat.cluster.api.failures import UNDECODABLE, TrustError, one_line
from kubeletdnat.errors import InputError

MAX_OUTPUT = 1 << 20

# Neither has a generated repr: each can hold a secret.


@dataclass(frozen=True, repr=False)
class Credential:
    token: str = ""
    certificate: bytes = b""  # PEM, as is the key
    key: bytes = b""
    username: str = ""
    password: str = ""


ANONYMOUS = Credential()


@dataclass(frozen=True, repr=False)
class Plugin:
    """A program that prints a credential."""

    argv: tuple[str, ...]
    api_version: str
    env: tuple[tuple[str, str], ...] = ()
    may_prompt: bool = False
    cluster_info: bytes = b""  # JSON, if the plugin asked for it
    install_hint: str = ""


class _Status(msgspec.Struct, rename="camel"):
    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: datetime | None = None


class _ExecCredential(msgspec.Struct, rename="camel"):
    api_version: str
    status: _Status


class PluginCache:
    """Thread-safe. One plugin runs at a time, since it may be talking to a person."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._plugin: Plugin | None = None
        self._credential = ANONYMOUS
        self._expiry = 0.0

    def credential(self, plugin: Plugin, deadline: float) -> Credential:
        if not self._lock.acquire(timeout=_left(deadline)):
            raise _failure(plugin, "did not finish in time")
        try:
            if plugin != self._plugin or time.time() >= self._expiry:
                self._credential, self._expiry = _parse(plugin, _run(plugin, deadline))
                self._plugin = plugin
            return self._credential
        finally:
            self._lock.release()

    def forget(self, credential: Credential) -> None:
        """A late refusal of an earlier credential leaves the present one alone."""
        if credential is self._credential:
            self._expiry = 0.0


def _run(plugin: Plugin, deadline: float) -> bytes:
    interactive = plugin.may_prompt and os.isatty(0) and os.isatty(2)
    # What a plugin says on stderr may hold a secret: a person may see it, a log may not.
    terminal = None if interactive else subprocess.DEVNULL
    try:
        process = subprocess.Popen(
            plugin.argv,
            env={**os.environ, **dict(plugin.env), "KUBERNETES_EXEC_INFO": _exec_info(plugin, interactive)},
            stdin=terminal,
            stdout=subprocess.PIPE,
            stderr=terminal,
            start_new_session=not interactive,
        )
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "bad arguments or environment"
        raise _failure(plugin, f"cannot be run: {cause}. {one_line(plugin.install_hint)}".strip()) from None
    try:
        output, _ = communicate(process, _left(deadline), MAX_OUTPUT)
    except subprocess.TimeoutExpired:
        raise _failure(plugin, "did not finish in time") from None
    except OverflowError:
        raise _failure(plugin, f"printed more than {MAX_OUTPUT >> 20} MiB") from None
    if process.returncode:
        raise _failure(plugin, f"exited with status {process.returncode}; run it by hand to see why")
    return bytes(output)


def _exec_info(plugin: Plugin, interactive: bool) -> str:
    spec: dict[str, object] = {"interactive": interactive}
    if plugin.cluster_info:
        spec["cluster"] = msgspec.Raw(plugin.cluster_info)
    info = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
    return msgspec.json.encode(info).decode()


def _parse(plugin: Plugin, output: bytes) -> tuple[Credential, float]:
    try:
        if output.lstrip().startswith(b"{"):  # client-go then takes nothing but JSON
            answer = msgspec.json.decode(output, type=_ExecCredential)
        else:
            from kubeletdnat.cluster.api import go_yaml  # slow to import

            answer = msgspec.convert(go_yaml.load(output), _ExecCredential)
    except (*UNDECODABLE, InputError):
        raise _failure(plugin, "did not print an ExecCredential") from None
    if answer.api_version != plugin.api_version:
        raise _failure(plugin, f"did not answer in {plugin.api_version}")
    status = answer.status
    token, certificate, key = status.token or "", status.client_certificate_data, status.client_key_data
    if bool(certificate) != bool(key) or not (token or certificate) or not fits_header(token):
        raise _failure(plugin, "gave neither a usable token nor a certificate with its key")
    expiry = status.expiration_timestamp.timestamp() if status.expiration_timestamp else math.inf
    pems = [(pem or "").encode(errors="replace") for pem in (certificate, key)]
    return Credential(token, pems[0], pems[1]), expiry


def fits_header(text: str) -> bool:
    """Checked early, because http.client's own complaint quotes the value."""
    return text.isascii() and text.isprintable()


def _left(deadline: float) -> float:
    return max(0.0, deadline - time.monotonic())


def _failure(plugin: Plugin, what: str) -> TrustError:
    return TrustError(f"the credential plugin {one_line(plugin.argv[0])} {what}")
