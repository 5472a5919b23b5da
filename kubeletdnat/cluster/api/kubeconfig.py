"""Find, merge and flatten kubeconfigs as client-go does. Nothing is written, and no error quotes a file."""

import base64
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, quote

import msgspec

from kubeletdnat.cluster.api import proxy
from kubeletdnat.cluster.api.credentials import ANONYMOUS, Credential, Plugin, fits_header
from kubeletdnat.errors import InputError

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
MAX_FILE = 16 << 20
_EXEC_VERSIONS = ("client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1")
_EXEC_EXTENSION = "client.authentication.k8s.io/exec"

# To Go, null is the empty value of any type, so every field and item below admits None.


class _Extension(msgspec.Struct):
    name: str | None = None
    extension: Any = None


class _Cluster(msgspec.Struct, rename="kebab"):
    server: str | None = None
    certificate_authority: str | None = None
    certificate_authority_data: str | None = None
    insecure_skip_tls_verify: bool | None = None
    tls_server_name: str | None = None
    proxy_url: str | None = None
    extensions: list[_Extension | None] | None = None


class _Variable(msgspec.Struct):
    name: str | None = None
    value: str | None = None


class _Exec(msgspec.Struct, rename="camel"):
    command: str | None = None
    api_version: str | None = None
    args: list[str | None] | None = None
    env: list[_Variable | None] | None = None
    interactive_mode: str | None = None
    provide_cluster_info: bool | None = None
    install_hint: str | None = None


class _AuthProvider(msgspec.Struct):
    name: str | None = None
    config: dict[str, str | None] | None = None


class _User(msgspec.Struct, rename="kebab"):
    token: str | None = None
    token_file: str | None = msgspec.field(default=None, name="tokenFile")
    client_certificate: str | None = None
    client_certificate_data: str | None = None
    client_key: str | None = None
    client_key_data: str | None = None
    username: str | None = None
    password: str | None = None
    exec: _Exec | None = None
    auth_provider: _AuthProvider | None = None
    as_user: str | None = msgspec.field(default=None, name="as")
    as_uid: str | None = None
    as_groups: list[str | None] | None = None
    as_user_extra: dict[str, list[str | None] | None] | None = None


class _Context(msgspec.Struct):
    cluster: str | None = None
    user: str | None = None


class _NamedCluster(msgspec.Struct):
    name: str | None = None
    cluster: _Cluster | None = None


class _NamedUser(msgspec.Struct):
    name: str | None = None
    user: _User | None = None


class _NamedContext(msgspec.Struct):
    name: str | None = None
    context: _Context | None = None


class _File(msgspec.Struct, rename="kebab"):
    current_context: str | None = None
    clusters: list[_NamedCluster | None] | None = None
    users: list[_NamedUser | None] | None = None
    contexts: list[_NamedContext | None] | None = None


@dataclass(frozen=True, repr=False)  # a repr would show secrets
class RestConfig:
    """All that it takes to reach one API server as one user, with every file already read."""

    server: SplitResult
    proxy: SplitResult | None = None
    authority: bytes = b""  # PEM; empty means the system's roots
    insecure: bool = False
    server_name: str = ""
    credential: Credential = ANONYMOUS
    plugin: Plugin | None = None
    impersonation: tuple[tuple[str, str], ...] = ()  # headers
    connect_timeout: float = 10.0


class Source:
    """The first there is of: the flag, KUBECONFIG, the pod's service account, ~/.kube/config.

    It is chosen once, so that a file which vanishes for a moment cannot turn us to another cluster.
    """

    def __init__(self, kubeconfig: str | None, context: str | None, master: str | None) -> None:
        self._context, self._master = context, master
        listed = os.environ.get("KUBECONFIG", "")
        self._service_account = None if kubeconfig or listed or context else _in_cluster()
        candidates = listed.split(os.pathsep) if listed else [os.path.expanduser("~/.kube/config")]
        self._paths = [kubeconfig] if kubeconfig else [path for path in candidates if os.path.exists(path)]
        if not (self._service_account or self._paths or master):
            if listed:
                raise InputError(f"KUBECONFIG names no file that exists: {listed}")
            raise InputError("no API server is configured: give --kubeconfig or --master, or set KUBECONFIG")
        self._piped: dict[str, bytes] = {}

    @property
    def is_by_service(self) -> bool:
        """Whether we dial the Service `kubernetes`, as a pod does."""
        return bool(self._service_account) and not self._master

    def read(self) -> RestConfig:
        """What the files say now."""
        if self._service_account:
            return _flatten(*self._service_account, self._master)
        files = [_parse(path, self._text(path)) for path in self._paths]
        try:
            return _flatten(*_select(files, self._context), self._master)
        except InputError as error:
            where = f"kubeconfig {os.pathsep.join(self._paths)}: " if files else ""
            raise InputError(f"{where}{error}") from None

    def _text(self, path: str) -> bytes:
        if path in self._piped:
            return self._piped[path]
        text = _read(path, "the kubeconfig")
        if not os.path.isfile(path):  # such as `--kubeconfig <(...)`, which can be read only once
            self._piped[path] = text
        return text


def _in_cluster() -> tuple[_Cluster, _User] | None:
    host, port = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBERNETES_SERVICE_PORT")
    token, authority = SERVICE_ACCOUNT / "token", SERVICE_ACCOUNT / "ca.crt"
    if not host or not port or not os.path.exists(token):
        return None
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    return _Cluster(server, str(authority)), _User(token_file=str(token))


def _parse(path: str, text: bytes) -> _File:
    try:
        file = msgspec.convert(_document(text) or {}, _File)
    except (msgspec.ValidationError, InputError) as error:  # these name types and places, never values
        raise InputError(f"{path} is not a kubeconfig: {error}") from None
    _anchor_paths(file, os.path.dirname(os.path.abspath(path)))
    return file


def _document(text: bytes) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    from kubeletdnat.cluster.api import go_yaml  # slow to import, and a service account does without

    return go_yaml.load(text)


def _anchor_paths(file: _File, directory: str) -> None:
    """A path is relative to the file that names it."""

    def anchored(path: str | None) -> str | None:
        return path and os.path.join(directory, path)

    for entry in file.clusters or ():
        if entry and (cluster := entry.cluster):
            cluster.certificate_authority = anchored(cluster.certificate_authority)
    for named in file.users or ():
        if named and (user := named.user):
            user.token_file = anchored(user.token_file)
            user.client_certificate = anchored(user.client_certificate)
            user.client_key = anchored(user.client_key)
            # A bare name is looked up in PATH.
            if user.exec and user.exec.command and os.sep in user.exec.command:
                user.exec.command = os.path.join(directory, user.exec.command)


def _select(files: list[_File], name: str | None) -> tuple[_Cluster, _User]:
    """The first file to set the current context, or to define a name, wins."""
    name = name or next((file.current_context for file in files if file.current_context), None)
    context = _find(name, "context", [file.contexts for file in files])
    if context is None and name:
        raise InputError(f"there is no context {name!r}")
    cluster = context and _find(context.cluster, "cluster", [file.clusters for file in files])
    user = context and _find(context.user, "user", [file.users for file in files])
    return cluster or _Cluster(), user or _User()


def _find(name: str | None, field: str, lists: list[list[Any] | None]) -> Any:
    """That field of the first entry that has both it and the name."""
    entries = (entry for entries in lists for entry in entries or () if entry)
    return next(filter(None, (getattr(e, field) for e in entries if (e.name or "") == (name or ""))), None)


def _flatten(cluster: _Cluster, user: _User, master: str | None) -> RestConfig:
    address = master or cluster.server
    if not address:
        raise InputError("no server is named: set current-context, or give --context or --master")
    if "://" not in address:
        address = f"https://{address}" if _mentions_tls(cluster, user) else f"http://{address}"
    server = proxy.parse_url(address, "--master" if master else "the server", ("https", "http"))
    via = proxy.choose(server, cluster.proxy_url, os.environ)
    if server.scheme == "http":  # credentials never travel in the clear
        return RestConfig(server, via, impersonation=_impersonation(user))
    authority = _pem(
        "certificate-authority", cluster.certificate_authority_data, cluster.certificate_authority
    )
    if authority and cluster.insecure_skip_tls_verify:
        raise InputError("certificate-authority and insecure-skip-tls-verify exclude each other")
    credential = _credential(user)
    return RestConfig(
        server,
        via,
        authority,
        insecure=bool(cluster.insecure_skip_tls_verify),
        server_name="" if master else cluster.tls_server_name or "",  # it named the other server
        credential=credential,
        plugin=_plugin(user.exec, address, cluster, authority) if credential == ANONYMOUS else None,
        impersonation=_impersonation(user),
    )


def _mentions_tls(cluster: _Cluster, user: _User) -> bool:
    authority = cluster.certificate_authority or cluster.certificate_authority_data
    certificate = user.client_certificate or user.client_certificate_data
    return bool(authority or certificate or cluster.insecure_skip_tls_verify)


def _credential(user: _User) -> Credential:
    token = _token(user)
    if not fits_header(token):
        raise InputError("the token holds characters that cannot be sent in a header")
    certificate = _pem("client-certificate", user.client_certificate_data, user.client_certificate)
    key = _pem("client-key", user.client_key_data, user.client_key) if certificate else b""
    if certificate and not key:
        raise InputError("client-certificate needs a client-key")
    return Credential(token, certificate, key, user.username or "", user.password or "")


def _token(user: _User) -> str:
    if provider := user.auth_provider:
        # The package would refresh an OIDC token without checking the issuer's certificate.
        token = (provider.config or {}).get("id-token")
        if provider.name != "oidc" or not token:
            raise InputError(f"auth-provider {provider.name!r} is not supported: use an exec plugin")
        return token
    written = (user.token or "").strip()
    if not user.token_file:
        return written
    try:
        token = _read(user.token_file, "the token file").decode(errors="replace").strip() or written
    except InputError:
        if not written:
            raise
        return written
    if not token:
        raise InputError(f"the token file {user.token_file} is empty")
    return token


def _plugin(config: _Exec | None, server: str, cluster: _Cluster, authority: bytes) -> Plugin | None:
    if config is None:
        return None
    if not config.command:
        raise InputError("exec.command is missing")
    if config.api_version not in _EXEC_VERSIONS:
        raise InputError(f"exec.apiVersion must be {' or '.join(_EXEC_VERSIONS)}")
    variables = [variable or _Variable() for variable in config.env or ()]
    if any(variable.name is None for variable in variables):
        raise InputError("an entry of exec.env has no name")
    return Plugin(
        (config.command, *(argument or "" for argument in config.args or ())),
        config.api_version,
        env=tuple((variable.name or "", variable.value or "") for variable in variables),
        may_prompt=config.interactive_mode != "Never",
        cluster_info=_cluster_info(server, cluster, authority) if config.provide_cluster_info else b"",
        install_hint=config.install_hint or "",
    )


def _cluster_info(server: str, cluster: _Cluster, authority: bytes) -> bytes:
    info = {
        "server": server,
        "tls-server-name": cluster.tls_server_name,
        "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
        "certificate-authority-data": authority,  # msgspec writes bytes as base64
        "proxy-url": cluster.proxy_url,
        "config": _find(_EXEC_EXTENSION, "extension", [cluster.extensions]),
    }
    try:
        return msgspec.json.encode({field: value for field, value in info.items() if value})
    except (TypeError, ValueError, RecursionError):
        raise InputError(f"the extension {_EXEC_EXTENSION} cannot be written as JSON") from None


def _impersonation(user: _User) -> tuple[tuple[str, str], ...]:
    headers = [("Impersonate-User", user.as_user), ("Impersonate-Uid", user.as_uid)]
    headers += [("Impersonate-Group", group) for group in user.as_groups or ()]
    for key, values in (user.as_user_extra or {}).items():
        headers += [(f"Impersonate-Extra-{quote(key, safe='', errors='replace')}", v) for v in values or ()]
    if not all(value.isprintable() for _, value in headers if value):
        raise InputError("a name to impersonate holds a control character")
    # Go sends UTF-8, and http.client encodes a header as Latin-1.
    return tuple((name, value.encode().decode("latin-1")) for name, value in headers if value)


def _pem(field: str, data: str | None, path: str | None) -> bytes:
    if data:
        try:
            return base64.b64decode("".join(data.split()), validate=True)
        except ValueError:
            raise InputError(f"{field}-data is not base64") from None
    if not path:
        return b""
    if "-----BEGIN" in path:  # quoting this "path" would print a key
        raise InputError(f"{field} takes a path; the content goes in {field}-data, as base64")
    content = _read(path, f"the {field} file")
    if not content:
        raise InputError(f"the {field} file {path} is empty")
    return content


def _read(path: str, what: str) -> bytes:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_FILE + 1)
    except (OSError, ValueError) as error:
        # A very long path is more likely a key or a token, pasted into the wrong field.
        shown = path if len(path) < 200 and path.isprintable() else f"(a path of {len(path)} characters)"
        cause = error.strerror if isinstance(error, OSError) else "not a path"
        raise InputError(f"cannot read {what} {shown}: {cause}") from None
    if len(content) > MAX_FILE:
        raise InputError(f"{what} {path} is larger than {MAX_FILE >> 20} MiB")
    return content
