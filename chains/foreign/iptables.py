"""Judging iptables rules."""

import re
import shlex
from collections.abc import Callable

from chains.foreign.walk import Action, Fate, Packet, Rule, all_of, fate, is_interface, negate
from chains.iptables import rules, save
from chains.ruleset import Frame

_ACTIONS = {
    "ACCEPT": Action.ACCEPT,
    "RETURN": Action.RETURN,
    "DROP": Action.DROP,
    "REJECT": Action.DROP,
    **dict.fromkeys(("DNAT", "REDIRECT", "NETMAP", "SNAT"), Action.TRANSLATE),
    "MASQUERADE": Action.OURS,  # anybody's does what ours would
}
_HARMLESS_MODULES = ("tcp", "comment", "multiport", "conntrack", "state")


def fate_in(saved_text: str, table: str, chain: str, packet: Packet, frame: Frame) -> Fate:
    saved = save.parse(saved_text, table)
    ours = rules.ours(saved, frame)
    judged = {
        name: [
            Rule(rule, True, Action.OURS)
            if (name, rule) in ours.hooks and table == "nat"
            else _judge(name, rule, packet, saved)
            for rule in lines
        ]
        for name, lines in saved.items()
        if name not in ours.chains
    }
    drops = re.search(rf"^:{chain} DROP ", saved_text, re.MULTILINE)
    return fate(judged, chain, Rule(f"-P {chain} DROP", True, Action.DROP if drops else Action.NONE))


def _judge(chain: str, rule: str, packet: Packet, saved: save.Chains) -> Rule:
    text = f"-A {chain} {rule}"
    try:
        words = iter(shlex.split(rule))
    except ValueError:
        return Rule(text, None, Action.ACCEPT)
    tests: list[bool | None] = []
    for word in words:
        option = next(words, "") if (inverted := word == "!") else word
        if option in ("-j", "-g"):
            target = next(words, "")
            action = Action.JUMP if target in saved else _ACTIONS.get(target, Action.NONE)
            matches = all_of(tests)
            return Rule(
                text, matches, Action.NONE if action == Action.OURS and not matches else action, target
            )
        if option == "--syn":
            tests.append(not inverted)
        elif option in _TESTS:
            tests.append(negate(_TESTS[option](next(words, ""), packet), inverted))
        else:
            tests.append(None)
    return Rule(text, False, Action.NONE)


def _is_port(ports: str, packet: Packet) -> bool | None:
    spans = [span.partition(":") for span in ports.split(",")]
    if not all(low.isdecimal() and (high or low).isdecimal() for low, _, high in spans):
        return None
    return any(int(low) <= packet.destination.port <= int(high or low) for low, _, high in spans)


def _is_state(states: str, _: Packet) -> bool | None:
    return True if "NEW" in states.split(",") else None if "NAT" in states else False


_TESTS: dict[str, Callable[[str, Packet], bool | None]] = {
    "-d": lambda network, packet: packet.is_for(network),
    "-p": lambda protocol, _: protocol in ("tcp", "all"),
    "-i": lambda name, packet: is_interface(packet.arrives_by, name),
    "-o": lambda name, packet: is_interface(packet.leaves_by, name),
    "-m": lambda module, _: module in _HARMLESS_MODULES or None,
    "--comment": lambda *_: True,
    "--dport": _is_port,
    "--dports": _is_port,
    "--ctstate": _is_state,
    "--state": _is_state,
}
