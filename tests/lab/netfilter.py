"""Looks at a host's netfilter with none of the product's code."""

import re
import shlex
import socket
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from .programs import find

if TYPE_CHECKING:
    from .host import Host

BACKENDS = ("nftables", "iptables-nft", "iptables-legacy")
# Both variants of iptables are given the same rules. A test of what those rules do needs only one.
LAYOUTS = BACKENDS[:2]

_NETLINK_NETFILTER = 12
_GET_GENERATION = 10 << 8 | 16  # NFNL_SUBSYS_NFTABLES, NFT_MSG_GETGEN
_NEW_GENERATION = 10 << 8 | 15
_NEW_TABLE, _GET_TABLE, _DUMP = 10 << 8, 10 << 8 | 1, 0x301
_FAMILIES = {1: "inet", 2: "ip", 3: "arp", 5: "netdev", 7: "bridge", 10: "ip6"}
_NOT_NATIVE = re.compile(r"ip6? (nat|filter|mangle|raw|security)|\w+ lab(_\w+)?")
_UNTOUCHED_CHAIN = re.compile(r":\w+ ACCEPT")


def dump(host: "Host") -> dict[str, str]:
    found = {
        "nftables": _native_tables(host),
        "iptables-nft": _saved(host, "nft"),
        "iptables-legacy": _saved(host, "legacy"),
    }
    return {backend: text for backend, text in found.items() if text}


def _table_names(host: "Host") -> list[str]:
    """From the kernel: beside a set that a newer nft made, even `nft list tables` crashes."""
    names = []
    with host.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER) as netlink:
        netlink.settimeout(10)
        netlink.send(struct.pack("=IHHII4x", 20, _GET_TABLE, _DUMP, 0, 0))
        rest = netlink.recv(65536)
        while (header := struct.unpack_from("=IH", rest))[1] == _NEW_TABLE:
            # The family opens the netfilter header, and the name is the first attribute.
            names.append(f"{_FAMILIES[rest[16]]} {rest[24 : rest.index(0, 24)].decode()}")
            rest = rest[header[0] :] or netlink.recv(65536)
    return names


def _native_tables(host: "Host") -> str:
    names = sorted(name for name in _table_names(host) if not _NOT_NATIVE.fullmatch(name))
    listings = [host.run("nft", "--stateless", "list", "table", name, check=False) for name in names]
    # A table may go meanwhile.
    assert all(each.returncode == 0 or "No such file" in each.stderr for each in listings), listings
    text = "".join(each.stdout for each in listings)

    def in_order(elements: re.Match[str]) -> str:
        # A hash lists the same elements in a different order each time it is made.
        lines = sorted(element.strip() for element in elements[1].split(","))
        return "elements = {\n" + "".join(f"\t\t\t{line},\n" for line in lines) + "\t\t}"

    return re.sub(r"elements = \{(.*?)\}", in_order, text, flags=re.DOTALL)


def _saved(host: "Host", variant: str) -> str:
    kept = []
    for program in ("iptables", "ip6tables"):
        # With `-t nat`, the legacy tool would create that table.
        saved = host.run(f"{program}-{variant}-save").stdout
        for name, body in sorted(re.findall(r"^\*(\w+)\n(.*?)^COMMIT\n(?=#|\Z)", saved, re.M | re.S)):
            lines = [re.sub(r"^(:\S+ \S+) \[\d+:\d+\]$", r"\1", line) for line in body.splitlines()]
            if lines := [line for line in lines if not _UNTOUCHED_CHAIN.fullmatch(line)]:
                kept += [f"# {program} {name}", *lines]
    return "".join(f"{line}\n" for line in kept)


def generation(host: "Host") -> int:
    with host.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER) as netlink:
        netlink.settimeout(10)
        netlink.send(struct.pack("=IHHII4x", 20, _GET_GENERATION, 1, 0, 0))
        reply = netlink.recv(4096)
    assert struct.unpack_from("=H", reply, 4) == (_NEW_GENERATION,), reply
    # The first attribute, after the netlink, netfilter and attribute headers.
    return struct.unpack_from("!I", reply, 24)[0]


def legacy_wrappers(log: Path, find: Callable[[str], str] = find) -> Iterator[tuple[str, str]]:
    """Scripts that log each write before running the real tool: legacy tables have no generation number."""
    note = f"echo >> {shlex.quote(str(log))}"
    for program in ("iptables-legacy", "ip6tables-legacy"):
        restore = f'case " $* " in *" --test "*|*" --version "*|*" -V "*) ;; *) {note};; esac'
        yield f"{program}-restore", f'{restore}\nexec {find(f"{program}-restore")} "$@"'
        edit = f'case " $* " in *" -"[ADEFINPRX]" "*) {note};; esac'
        yield program, f'{edit}\nexec {find(program)} "$@"'
