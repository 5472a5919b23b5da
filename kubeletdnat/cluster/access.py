"""All that it takes to reach one API server as one user, with every file already read."""

from dataclasses import dataclass
from urllib.parse import SplitResult

# None of these has a generated repr: each can hold a secret.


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


@dataclass(frozen=True, repr=False)
class Access:
    server: SplitResult
    proxy: SplitResult | None = None
    authority: bytes = b""  # PEM; empty means the system's roots
    insecure: bool = False
    server_name: str = ""
    credential: Credential = ANONYMOUS
    plugin: Plugin | None = None
    impersonation: tuple[tuple[str, str], ...] = ()  # headers


def fits_header(text: str) -> bool:
    """Checked early, because http.client's own complaint quotes the value."""
    return text.isascii() and text.isprintable()
