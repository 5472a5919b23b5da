"""Judging native nftables rules, from their JSON form."""

from collections.abc import Callable
from typing import Any

from chains.foreign.walk import Action, Fate, Packet, Rule, all_of, fate, is_interface, negate

_ACTIONS = {
    "accept": Action.ACCEPT,
    "return": Action.RETURN,
    "drop": Action.DROP,
    "reject": Action.DROP,
    "jump": Action.JUMP,
    "goto": Action.JUMP,
    **dict.fromkeys(("dnat", "redirect", "snat"), Action.TRANSLATE),
}
_HARMLESS = ("counter", "log", "mangle")


def fate_in(objects: list[dict[str, Any]], chain: dict[str, Any], packet: Packet) -> Fate:
    """`objects` is the listing of one table, and `chain` one of its base chains."""
    judged: dict[str, list[Rule]] = {}
    for rule in (item["rule"] for item in objects if "rule" in item):
        judged.setdefault(rule["chain"], []).append(_judge(rule, packet))
    text = f"the drop policy of chain {chain['family']} {chain['table']} {chain['name']}"
    return fate(
        judged, chain["name"], Rule(text, True, Action.DROP if chain.get("policy") == "drop" else Action.NONE)
    )


def _judge(rule: dict[str, Any], packet: Packet) -> Rule:
    place = f"rule {rule['family']} {rule['table']} {rule['chain']} handle {rule['handle']}"
    tests: list[bool | None] = []
    for statement in rule.get("expr", ()):
        kind, body = next(iter(statement.items())) if isinstance(statement, dict) else ("", None)
        if kind in _ACTIONS:
            details = body if isinstance(body, dict) else {}
            if isinstance(details.get("addr"), dict):  # from a map, which may lack this packet
                tests.append(None)
            return Rule(f"{place} ({kind})", all_of(tests), _ACTIONS[kind], details.get("target", ""))
        if kind not in _HARMLESS:
            tests.append(_test(body, packet) if kind == "match" else None)
    # A verdict map or an iptables extension may do anything.
    return Rule(place, all_of(tests), Action.ACCEPT if None in tests else Action.NONE)


def _test(match: Any, packet: Packet) -> bool | None:
    left, right = match["left"], match["right"]
    if match["op"] not in ("==", "!=", "in") or not isinstance(left, dict):
        return None
    kind, selector = next(iter(left.items()))
    if not isinstance(selector, dict):
        return None
    subject = selector.get("protocol", kind), selector.get("field", selector.get("key"))
    if subject[0] in ("udp", "icmp", "icmpv6", "ip6" if packet.destination.address.version == 4 else "ip"):
        return False
    if subject not in _TESTS:
        return None
    values = right["set"] if isinstance(right, dict) and "set" in right else right
    results = [_TESTS[subject](value, packet) for value in (values if isinstance(values, list) else [values])]
    return negate(True if True in results else None if None in results else False, match["op"] == "!=")


def _is_address(value: Any, packet: Packet) -> bool | None:
    if isinstance(value, dict) and "prefix" in value:
        return packet.is_for("{addr}/{len}".format(**value["prefix"]))
    return packet.is_for(str(value))


def _is_port(value: Any, packet: Packet) -> bool | None:
    low, high = value.get("range", (None, None)) if isinstance(value, dict) else (value, value)
    return low <= packet.destination.port <= high if isinstance(low, int) and isinstance(high, int) else None


_TESTS: dict[tuple[str, str | None], Callable[[Any, Packet], bool | None]] = {
    ("ip", "daddr"): _is_address,
    ("ip6", "daddr"): _is_address,
    ("tcp", "dport"): _is_port,
    ("ip", "protocol"): lambda value, _: value == "tcp",
    ("meta", "l4proto"): lambda value, _: value == "tcp",
    ("meta", "nfproto"): lambda value, packet: value == f"ipv{packet.destination.address.version}",
    ("meta", "iifname"): lambda value, packet: is_interface(packet.arrives_by, str(value)),
    ("meta", "oifname"): lambda value, packet: is_interface(packet.leaves_by, str(value)),
    ("ct", "state"): lambda value, _: value == "new",
}
