"""The `wg` tool, which configures the kernel's WireGuard and wireguard-go alike.

Private keys pass through its standard input and output only. No error quotes either.
"""

import re
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from ipaddress import ip_network
from typing import NamedTuple

from chains.addresses import Destination, Network, parse_destination
from chains.errors import KernelError, UnavailableError
from chains.process import find_tool, run_tool

# Holds a NAT's mapping open, and makes a peer behind one call first.
KEEPALIVE_SECONDS = 25
# WireGuard renews a session every two minutes, and gives it up after three.
SESSION_SECONDS = 180
HANDSHAKE_STATES = ("fresh", "stale", "never")

_NONE = "(none)"
_KEY = re.compile(r"[A-Za-z0-9+/]{43}=")
_REMOVALS_PER_CALL = 500


class LivePeer(NamedTuple):
    endpoint: Destination | None
    allowed: frozenset[Network]
    handshake: int  # Unix time, or 0 for never
    keepalive: int
    has_preshared_key: bool


@dataclass(frozen=True)
class Dump:
    private_key: str | None = field(repr=False)
    public_key: str | None
    port: int
    peers: dict[str, LivePeer]


class Setting(NamedTuple):
    """A peer to write. Without an endpoint it keeps the one that it has."""

    key: str
    allowed: frozenset[Network]
    endpoint: Destination | None


def handshake_state(peer: LivePeer, now: float) -> str:
    if not peer.handshake:
        return "never"
    return "fresh" if now - peer.handshake < SESSION_SECONDS else "stale"


def public_key(private: str) -> str:
    return _run("pubkey", stdin=private + "\n").strip()


def show(interface: str) -> Dump:
    return parse_dump(_run("show", interface, "dump"))


def parse_dump(text: str) -> Dump:
    try:
        first, *rows = (line.split("\t") for line in text.splitlines())
        private, public, port, _ = first
        peers = {
            key: LivePeer(
                parse_destination(endpoint),
                frozenset(ip_network(cidr, strict=False) for cidr in allowed.split(",") if cidr != _NONE),
                int(handshake),
                0 if keepalive == "off" else int(keepalive),
                preshared != _NONE,
            )
            for key, preshared, endpoint, allowed, handshake, _, _, keepalive in rows
        }
        return Dump(
            None if private == _NONE else private, None if public == _NONE else public, int(port), peers
        )
    except ValueError:
        raise KernelError("cannot read the output of wg show") from None


def endpoints(interface: str, public_keys: Container[str]) -> dict[str, Destination]:
    """Where these peers are now. Far cheaper than `show`."""
    rows = (line.partition("\t") for line in _run("show", interface, "endpoints").splitlines())
    return {key: place for key, _, text in rows if key in public_keys and (place := parse_destination(text))}


def received(interface: str, seconds: float | None = None) -> dict[str, int]:
    """Bytes from each peer, handshakes and keepalives included."""
    rows = (line.split("\t") for line in _run("show", interface, "transfer", seconds=seconds).splitlines())
    return {key: int(count) for key, count, _ in rows}


def in_session(interface: str, now: float) -> set[str]:
    """The peers with a recent handshake."""
    rows = (line.split("\t") for line in _run("show", interface, "latest-handshakes").splitlines())
    return {key for key, handshake in rows if now - int(handshake) < SESSION_SECONDS}


def release_port(interface: str) -> None:
    _run("set", interface, "listen-port", "0")


def set_identity(interface: str, private: str, port: int) -> None:
    _run("addconf", interface, "/dev/stdin", stdin=f"[Interface]\nPrivateKey={private}\nListenPort={port}\n")


def set_peers(interface: str, settings: Iterable[Setting]) -> None:
    """Touches these peers and no other."""
    lines = []
    for key, allowed, endpoint in settings:
        lines += ["[Peer]", f"PublicKey={key}", f"PersistentKeepalive={KEEPALIVE_SECONDS}"]
        lines += [f"AllowedIPs={prefix}" for prefix in allowed]
        lines += [f"Endpoint={endpoint}"] if endpoint else []
    if lines:
        _run("addconf", interface, "/dev/stdin", stdin="\n".join([*lines, ""]))


def remove_peers(interface: str, public_keys: list[str]) -> None:
    """`wg` can name a peer to remove only in its arguments. These keys are public: each was on a Node."""
    for start in range(0, len(public_keys), _REMOVALS_PER_CALL):
        batch = public_keys[start : start + _REMOVALS_PER_CALL]
        _run("set", interface, *(word for key in batch for word in ("peer", key, "remove")))


def replace_peers(interface: str, settings: Iterable[Setting]) -> None:
    """A new peer begins a handshake at once, where an old one would wait five seconds from the last.

    In one call, so that no reader finds the peer missing.
    """
    words = []
    for key, allowed, endpoint in settings:
        words += ["peer", key, "remove", "peer", key, "endpoint", str(endpoint)]
        words += ["persistent-keepalive", str(KEEPALIVE_SECONDS), "allowed-ips", ",".join(map(str, allowed))]
    if words:
        _run("set", interface, *words)


def _run(*arguments: str, stdin: str = "", seconds: float | None = None) -> str:
    if not (tool := find_tool("wg")):
        raise UnavailableError("wg is not installed; it is in the package wireguard-tools")
    output = run_tool([tool, *arguments], stdin, seconds=seconds)
    if output.status != 0:
        raise KernelError(f"wg {arguments[0]} failed: {_KEY.sub('(a key)', output.complaint())}")
    return output.stdout
