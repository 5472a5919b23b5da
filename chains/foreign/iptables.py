"""Reading what iptables-save prints as rules to walk."""

import functools
import re
from collections.abc import Callable, Iterator

from chains.addresses import Address, parse_destination
from chains.foreign.packet import End, Packet, any_of, is_interface, negate
from chains.foreign.walk import Action, BaseChain, Rule, Test, cannot_tell
from chains.iptables import rules, save
from chains.ruleset import Frame

PRIORITIES = {"raw": -300, "mangle": -150, "nat": -100, "filter": 0}
SNAT_PRIORITY = 100

_WORD = re.compile(r'"(?:[^"\\]|\\.)*+"|\S+', re.DOTALL)
_PORTS = re.compile(r"([0-9]{1,5})(?::([0-9]{1,5}))?")
_MARK = re.compile(r"0x[0-9a-f]+")
_DESTINATION = re.compile(r" --to-destination (\S+)")
_PLAIN_MASQUERADE = re.compile(r"-o (\S+) -j MASQUERADE")
_ACTIONS = {
    "ACCEPT": Action.ACCEPT,
    "RETURN": Action.RETURN,
    "SNAT": Action.SNAT,
    "MASQUERADE": Action.OURS,
    "NOTRACK": Action.UNTRACK,
    **dict.fromkeys(("DROP", "REJECT"), Action.DROP),
    **dict.fromkeys(("DNAT", "REDIRECT", "NETMAP"), Action.DNAT),
    **dict.fromkeys(("MARK", "HMARK", "TPROXY", "NFQUEUE"), Action.MARK),
}
# These targets matter only with a certain option.
_OPTIONS = {"CT": ("--notrack", Action.UNTRACK), "CONNMARK": ("--restore-mark", Action.MARK)}
# These match by their options alone. Another, such as `socket`, may be a test in itself.
_PLAIN_MODULES = ("tcp", "comment", "multiport", "iprange", "conntrack", "state", "mark")


def base_chains(saved_text: str, variant: str, family: int, table: str, frame: Frame) -> list[BaseChain]:
    saved = save.parse(saved_text, table)
    command = f"{'iptables' if family == 4 else 'ip6tables'}-{variant} -t {table}"
    ours = rules.ours(saved, frame).chains

    @functools.cache
    def rules_of(chain: str) -> list[Rule]:
        found = []
        for line in saved.get(chain, ()):
            tests, option, target = _split(line)
            if target in ours:
                action = Action.OURS if table == "nat" else None
                tests.append(lambda packet: not packet.passes_ours)
            elif target in saved:
                action = Action.GOTO if option == "-g" else Action.JUMP
            elif target in _OPTIONS and _OPTIONS[target][0] in line:
                action = _OPTIONS[target][1]
            else:
                action = _ACTIONS.get(target)
            if action:
                text = f"{command} -A {chain} {line}"
                found.append(Rule(text, action, tests, target, _sends_to(line), _masquerades_all_into(line)))
        return found

    def base_chain(name: str) -> BaseChain:
        is_snat = table == "nat" and name in ("POSTROUTING", "INPUT")
        drops = f"\n:{name} DROP " in saved_text.partition("\n-A ")[0]
        return BaseChain(
            tool=f"iptables-{variant}",
            families=(family,),
            hook=name.lower(),
            priority=SNAT_PRIORITY if is_snat else PRIORITIES[table],
            is_nat=table == "nat",
            name=name,
            rules_of=rules_of,
            drop_policy=Rule(f"{command} -P {name} DROP", Action.DROP) if drops else None,
        )

    return [base_chain(name) for name in rules.BUILT_IN_CHAINS if name in saved]


def _sends_to(line: str) -> Address | None:
    to = parse_destination(match[1]) if (match := _DESTINATION.search(line)) else None
    return to.address if to else None


def _masquerades_all_into(line: str) -> str:
    return match[1] if (match := _PLAIN_MASQUERADE.fullmatch(line)) else ""


def _split(line: str) -> tuple[list[Test], str, str]:
    """A rule's tests, its -j or -g, and its target."""
    tests: list[Test] = []
    words = iter(_WORD.findall(line))
    for word in words:
        option = next(words, "") if (is_inverted := word == "!") else word
        if option in ("-j", "-g"):
            return tests, option, next(words, "")
        # The mark of a connection goes by the same option as that of a packet.
        test = cannot_tell if option == "--mark" and "-m connmark" in line else _test(option, words)
        tests.append(functools.partial(_inverse, test) if is_inverted else test)
    return tests, "", ""


def _test(option: str, words: Iterator[str]) -> Test:
    if option == "--tcp-flags":
        examined, wanted = (set(next(words, "").lower().split(",")) - {"none"} for _ in range(2))
        return lambda packet: packet.tcp_flags & examined == wanted
    return functools.partial(_QUESTIONS[option], next(words, "")) if option in _QUESTIONS else cannot_tell


def _inverse(test: Test, packet: Packet) -> bool | None:
    return negate(test(packet))


def _has_port(end: End, ports: str) -> bool | None:
    spans = map(_PORTS.fullmatch, ports.split(","))
    return any_of(end.has_port(int(span[1]), int(span[2] or span[1])) if span else None for span in spans)


def _has_state(states: str, packet: Packet) -> bool | None:
    return any_of(map(packet.has_state, states.split(",")))


def _has_mark(text: str, packet: Packet) -> bool | None:
    return packet.has_mark(int(mark[0], 16)) if (mark := _MARK.match(text)) else None


_QUESTIONS: dict[str, Callable[[str, Packet], bool | None]] = {
    "-s": lambda network, packet: packet.source.is_in(network),
    "-d": lambda network, packet: packet.destination.is_in(network),
    "-i": lambda name, packet: is_interface(packet.arrives_by, name),
    "-o": lambda name, packet: is_interface(packet.leaves_by, name),
    "-p": lambda protocol, _: protocol in ("tcp", "6"),
    "-m": lambda module, _: module in _PLAIN_MODULES or None,
    "--mark": _has_mark,
    "--comment": lambda *_: True,
    "--src-range": lambda span, packet: packet.source.is_between(*span.partition("-")[::2]),
    "--dst-range": lambda span, packet: packet.destination.is_between(*span.partition("-")[::2]),
    **dict.fromkeys(("--sport", "--sports"), lambda ports, packet: _has_port(packet.source, ports)),
    **dict.fromkeys(("--dport", "--dports"), lambda ports, packet: _has_port(packet.destination, ports)),
    **dict.fromkeys(("--ctstate", "--state"), _has_state),
}
