"""From a flag's text to its value. Each function raises ValueError, saying what it wanted."""

import ipaddress
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress

from chains.addresses import (
    ANY_PORT,
    Destination,
    Network,
    is_unicast,
    parse_address,
    parse_destination,
    split_host_port,
)

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_DURATION_PART = re.compile(r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(ns|us|µs|ms|s|m|h)")
_LONGEST_DURATION = 365 * 86400
_LABEL = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_RESERVED_CHAINS = re.compile(
    r"PREROUTING|INPUT|FORWARD|OUTPUT|POSTROUTING|ACCEPT|DROP|RETURN|QUEUE|REJECT|LOG|MARK"
    r"|[DS]NAT|MASQUERADE|REDIRECT|KDNAT-.*"
)


def network(text: str) -> Network:
    """A CIDR with host bits set means its network, as in Go."""
    host, _, length = text.partition("/")
    address = parse_address(host)
    if address is None or not re.fullmatch("[0-9]{1,3}", length) or int(length) > address.max_prefixlen:
        raise ValueError("not a CIDR such as 10.254.0.0/16")
    return ipaddress.ip_network((address, int(length)), strict=False)


def is_special(network: Network) -> bool:
    """Whether no tunnel can carry it."""
    return network.is_loopback or network.is_multicast or network.is_link_local or not network.prefixlen


def integer(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch("[0-9]{1,10}", text) or not least <= int(text) <= most:
            raise ValueError(f"not a whole number from {least} to {most}")
        return int(text)

    return parse


port = integer(1, 65535)


def port_or_any(text: str) -> int:
    try:
        return ANY_PORT if text.lower() == "any" else port(text)
    except ValueError as error:
        raise ValueError(f"{error}, or any") from None


def mtu(text: str) -> int:
    return 0 if text == "0" else integer(576, 65535)(text)


def duration(text: str) -> float:
    """Go's syntax, in seconds."""
    if text != "0" and (not text or _DURATION_PART.sub("", text)):
        raise ValueError("not a duration such as 500ms, 30s or 1m30s")
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(text))
    if seconds > _LONGEST_DURATION:
        raise ValueError("longer than a year")
    return seconds


def period(text: str) -> float:
    if (seconds := duration(text)) < 0.01:
        raise ValueError("shorter than 10ms")
    return seconds


def boolean(text: str) -> bool:
    if text.lower() not in ("1", "t", "true", "0", "f", "false"):
        raise ValueError("neither true nor false")
    return text.lower() in ("1", "t", "true")


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        for choice in choices:
            if text.lower() == choice.lower():
                return choice
        raise ValueError(f"not one of {', '.join(choices)}")

    return parse


def chain_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,27}", text):
        raise ValueError("not a chain name: up to 28 letters, digits, dashes, dots or underscores")
    if _RESERVED_CHAINS.fullmatch(text):
        raise ValueError("a reserved name")
    return text


def interface_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,14}", text):
        raise ValueError("not an interface name: up to 15 letters, digits, dashes, dots or underscores")
    return text


def object_name(text: str) -> str:
    if len(text) > 253 or not re.fullmatch(rf"{_LABEL}(?:\.{_LABEL})*", text):
        raise ValueError("not a name under RFC 1123: lower-case letters, digits, dashes and dots")
    return text


def socket_path(text: str) -> str:
    if not 0 < len(os.fsencode(text)) <= 107 or text.endswith("/"):
        raise ValueError("not the path of a socket, which has up to 107 bytes")
    return text


def image(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][-\w.:/@]{0,511}", text, re.ASCII):
        raise ValueError("not an image such as registry.example/kubeletdnat:0.2.0")
    return text


def pod_fields(text: str) -> str:
    with suppress(ValueError, RecursionError):
        match json.loads(text):
            case {"containers": [dict(container)]} if isinstance(container.get("env", []), list):
                return text
            case dict(fields) if "containers" not in fields:
                return text
    raise ValueError('not a JSON object such as {"hostNetwork": true}, with one container at most')


def destination(text: str) -> Destination:
    if (parsed := parse_destination(text)) is None:
        raise ValueError("not an IP address, with or without a port")
    return parsed


def endpoint(text: str) -> str:
    """`auto`, or an address or host name with or without a port."""
    host, _ = split_host_port(text) or ("", 0)
    is_name = re.fullmatch(rf"(?:{_LABEL}\.)*(?![0-9]+$){_LABEL}\.?", host.lower())
    address = parse_address(host)
    if address is None and not is_name:
        raise ValueError("not auto, HOST or HOST:PORT")
    if (address is not None and not is_unicast(address)) or host.lower().rstrip(".") == "localhost":
        raise ValueError("not an address at which another host can reach us")
    return text


def listen_address(text: str) -> tuple[str, int] | None:
    if text == "0":
        return None
    host, number = split_host_port(text) or ("", 0)
    if not number:
        raise ValueError("not HOST:PORT, :PORT or 0")
    return host, number
