"""What one end's kernel holds, read with netfilter's and iproute2's own tools."""

import json
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network

from tests.lab import Host

from . import oracle

CHAIN = "node-access-dnat"
MAX_CHAIN_RULES = 12
ROUTE_PROTOCOL = 107
FORWARDING = ("net.ipv4.ip_forward", "net.ipv4.conf.tun0.forwarding", "net.ipv6.conf.all.forwarding")

_ELEMENT = re.compile(r"(\S+)(?: \. (\d+))?(?: : (\S+))?,")
_BRANCH = re.compile(r"-d (\S+) -j (KDNAT-\S+)")
_DNAT = re.compile(
    r"-d (?P<address>\S+)/(?:32|128)(?: -p tcp -m tcp --dport (?P<port>\d+))?"
    r" -j DNAT --to-destination (?:127\.0\.0\.1:9|\[::1\]:9|\[?(?P<to>[0-9a-f.:]+?)\]?(?(port):(?P=port)))"
)


@dataclass
class Reading:
    """Lists, so that a rule which is there twice shows."""

    translations: list[tuple[tuple[str, int | None], str]] = field(default_factory=list)
    # Every other rule, chain and setting, with its place.
    frame: list[str] = field(default_factory=list)
    routes: list[str] = field(default_factory=list)
    # Whether the IPv4 chain is a tree. It says nothing about right or wrong.
    is_split: bool = False

    def facts(self) -> Counter[str]:
        return Counter(
            [
                *(f"{address} port {port or 'any'} -> {to}" for (address, port), to in self.translations),
                *(f"route {route}" for route in self.routes),
                *self.frame,
            ]
        )


def difference(found: Reading, wanted: Reading) -> list[str]:
    has, needs = found.facts(), wanted.facts()
    return [
        *(f"missing: {fact}" for fact in sorted((needs - has).elements())),
        *(f"surplus: {fact}" for fact in sorted((has - needs).elements())),
    ]


def read(host: Host, role: str, backend: str) -> Reading:
    reading = Reading(routes=_routes(host))
    for holder, text in host.netfilter().items():
        if holder != backend:
            reading.frame.append(f"rules in {holder}")
        elif backend == "nftables":
            _read_nftables(text, reading)
        else:
            for table, body in re.findall(r"^# (.*)\n([^#]*)", text, re.MULTILINE):
                _read_iptables(table, body, reading)
    if role == oracle.GATEWAY:
        reading.frame += [f"{name} = {host.sysctl(name)}" for name in FORWARDING]
    return reading


def _routes(host: Host) -> list[str]:
    listings = host.sh(f"for f in 4 6; do ip -$f -json route show table all proto {ROUTE_PROTOCOL}; done")
    return [
        f"{route['dst']} {route.get('type') or 'dev ' + route['dev']} metric {route.get('metric')}"
        for listing in listings.splitlines()
        for route in json.loads(listing)
    ]


def _read_nftables(text: str, reading: Reading) -> None:
    block, position = "", 0
    for line in map(str.strip, text.splitlines()):
        if line in ("", "}", "elements = {"):
            continue
        if element := _ELEMENT.fullmatch(line):
            address, port, to = element.groups()
            reading.translations.append(((address, port and int(port)), to or oracle.REFUSED))
        elif line.endswith("{"):
            block, position = line.removesuffix(" {"), 0
            reading.frame.append(block)
        else:
            position += 1
            reading.frame.append(f"{block}, line {position}: {line}")


def _read_iptables(table: str, body: str, reading: Reading) -> None:
    chains: dict[str, list[str]] = defaultdict(list)
    for line in body.splitlines():
        if line.startswith(":"):
            chains[line[1:].split()[0]] = []
        else:
            _, chain, *rule = line.split(" ", 2)
            chains[chain] += rule or [""]

    def walk(chain: str, path: list[IPv4Network | IPv6Network]) -> None:
        """A translation counts only where a packet for its address gets to it."""
        rules = chains.pop(chain)
        if len(rules) > MAX_CHAIN_RULES or (path and not rules):
            reading.frame.append(f"{table} {chain} has {len(rules)} rules")
        for rule in rules:
            if (branch := _BRANCH.fullmatch(rule)) and branch[2] in chains:
                reading.is_split |= table == "iptables nat"
                walk(branch[2], [*path, ip_network(branch[1])])
            elif (dnat := _DNAT.fullmatch(rule)) and all(ip_address(dnat["address"]) in net for net in path):
                port = dnat["port"] and int(dnat["port"])
                reading.translations.append(((dnat["address"], port), dnat["to"] or oracle.REFUSED))
            else:
                reading.frame.append(f"{table} {chain}: {rule}")

    if CHAIN in chains:
        reading.frame.append(f"{table} {CHAIN}")
        walk(CHAIN, [])
    for chain, rules in chains.items():
        reading.frame.append(f"{table} {chain}")
        reading.frame += [f"{table} {chain}, line {n}: {rule}" for n, rule in enumerate(rules, 1)]
