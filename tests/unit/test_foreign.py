"""The judges of other people's rules give a result for any table, and soon."""

import random
from ipaddress import ip_address

import pytest

from chains.addresses import Destination
from chains.foreign import iptables, nftables, survey
from chains.foreign.packet import End, Packet
from chains.foreign.walk import Action, BaseChain, Rule, cannot_tell, follow
from chains.ruleset import NodeFrame, OutboundFrame

DIALLED, ACCESS = Destination(ip_address("10.1.1.11"), 10250), ip_address("10.254.1.11")
PACKET = Packet(4, End(), End(*DIALLED))
FRAMES = [kind("node-access-dnat", "tun0", (4,)) for kind in (OutboundFrame, NodeFrame)]


def walk(chains):
    return follow(BaseChain("nftables", (4,), "output", 0, False, "0", chains.__getitem__, None), PACKET)[0]


def jump(target, *tests):
    return Rule("jump", Action.JUMP, tests, str(target))


def test_each_rule_is_tried_once_whatever_the_fan_out():
    tried = []
    chains = {str(n): [jump(n + 1, tried.append)] * 50 for n in range(60)}
    chains["60"] = [Rule("deep", Action.DROP, [cannot_tell])]
    assert walk(chains)[Action.DROP].text == "deep"
    assert len(tried) == 60 * 50


@pytest.mark.parametrize(
    "chains",
    [{"0": [jump(1)], "1": [jump(0)]}, {str(n): [jump(n + 1)] for n in range(5000)}],
    ids=["cycle", "too deep"],
)
def test_what_cannot_be_followed_makes_nothing_certain(chains):
    chains["0"].append(Rule("after", Action.DROP))
    assert walk(chains).keys() > {Action.DROP}


def test_a_rule_that_may_match_leaves_both_endings_open():
    maybe, drop = Rule("maybe", Action.ACCEPT, [cannot_tell]), Rule("drop", Action.DROP)
    assert walk({"0": [maybe, drop]}) == {Action.ACCEPT: maybe, Action.DROP: drop}
    assert walk({"0": [jump(1, cannot_tell), drop], "1": []}) == {Action.DROP: drop}


def judge(chains, chance):
    """The kinds of obstacle found."""
    trip = survey.Trip(DIALLED, ACCESS, None, chance.choice(["eth0", None]), chance.random() < 0.5)
    backend = chance.choice(["nftables", "iptables-nft", "iptables-legacy"])
    found = survey.obstacles(chains, trip, chance.choice(FRAMES), backend)
    return {(obstacle.action, obstacle.surely_matches) for obstacle in found}


EVERY_KIND = {
    (action, is_sure)
    for action in (Action.DROP, Action.DNAT, Action.SNAT, Action.UNTRACK)
    for is_sure in (True, False)
}
CHAINS = ["OUTPUT", "PREROUTING", "FORWARD", "INPUT", "POSTROUTING", "a", "b", "node-access-dnat"]
OPTIONS = [
    *["-s", "-d", "-i", "-o", "-p", "-m", "--mark", "--comment", "--src-range", "--dst-range"],
    *["--sport", "--sports", "--dport", "--dports", "--ctstate", "--state"],
    *["!", "--tcp-flags", "--odd", "-j", "-g"],
]
VALUES = [
    *["10.0.0.0/8", "10.1.1.11/255.0.255.0", "::/0", "1.2.3.4/99", "10.0.0.1-::1", "-", "+", "tcp", "tun+"],
    *["NEW,DNAT", "SYN", "NONE", "10250", "1:65535", "9:", ":", ",", "9" * 5000],
    *["²", "\udcff", 'x"', '"a b"', "\\", "'"],
]
TARGETS = [*CHAINS, "ACCEPT", "DROP", "RETURN", "DNAT", "SNAT", "MASQUERADE", "CT --notrack", "LOG", ""]


def test_random_iptables_rules():
    kinds = set()
    for seed in range(1000):
        chance = random.Random(seed)
        table = chance.choice(list(iptables.PRIORITIES))
        lines = [
            f"*{table}",
            *(f":{name} {chance.choice(['ACCEPT', 'ACCEPT', 'DROP'])} [0:0]" for name in CHAINS),
        ]
        for _ in range(chance.randrange(25)):
            words = [chance.choice(pool) for _ in range(chance.randrange(3)) for pool in (OPTIONS, VALUES)]
            words += [chance.choice(["-j", "-g"]), chance.choice(TARGETS)]
            lines.append(" ".join(["-A", chance.choice(CHAINS), *words]))
        text = "\n".join([*lines, "COMMIT\n"])
        kinds |= judge(iptables.base_chains(text, "nft", 4, table, FRAMES[0]), chance)
    assert kinds >= EVERY_KIND


FLAGS = {"payload": {"protocol": "tcp", "field": "flags"}}
SUBJECTS = [
    FLAGS,
    *({"payload": {"protocol": name, "field": "daddr"}} for name in ("ip", "ip6", "udp", None)),
    *({"payload": {"protocol": "tcp", "field": name}} for name in ("dport", "sport")),
    *({"meta": {"key": key}} for key in ("l4proto", "nfproto", "oif", "iifname", "mark")),
    {"ct": {"key": "state"}},
]
ATOMS = [None, True, -1, 10250, 2**70, 1.5, "", "@s", "@gone", "10.1.1.11", "::1", "new", "syn", "tun*", "ip"]
VERDICTS = [
    "accept",
    "drop",
    "return",
    "jump",
    "goto",
    "dnat",
    "snat",
    "notrack",
    "masquerade",
    "xt",
    "counter",
]


def expression(chance, depth=3):
    def inner():
        return expression(chance, depth - 1)

    shapes = [
        lambda: [inner() for _ in range(chance.randrange(3))],
        lambda: {chance.choice(["set", "range", "concat", "|", "odd"]): [inner(), inner()]},
        lambda: {"&": [FLAGS, inner()]},
        lambda: {"prefix": {"addr": inner(), "len": inner()}},
        lambda: {"elem": {"val": inner()}},
        lambda: {"set": [[inner(), statement(chance, depth - 1)]]},
    ]
    return chance.choice(shapes)() if depth > 0 and chance.random() < 0.4 else chance.choice(ATOMS + SUBJECTS)


def statement(chance, depth=3):
    one, other = expression(chance, depth), expression(chance, depth)
    lookup = {"key": one, "data": other}
    bodies = [None, one, {"target": chance.choice(CHAINS)}, {"family": other, "addr": {"map": lookup}}]
    test = {"op": chance.choice(["==", "!=", "in", "!", "<"]), "left": one, "right": other}
    verdict = {chance.choice(VERDICTS): chance.choice(bodies)}
    return chance.choice([{"match": test}, {"match": test}, {"vmap": lookup}, verdict, verdict, one, {}])


def test_random_nftables_rules():
    kinds = set()
    for seed in range(1000):
        chance = random.Random(seed)
        objects = [{"set": {"name": "s", "elem": expression(chance)}}, expression(chance)]
        for name in CHAINS:
            kind, priority = chance.choice(["nat", "filter"]), chance.choice([-300, -110, -100, 0, None])
            chain = {"family": "inet", "name": name, "hook": name.lower(), "type": kind, "prio": priority}
            objects.append({"chain": chain})
        for _ in range(chance.randrange(20)):
            statements = [statement(chance) for _ in range(chance.randrange(4))]
            objects.append({"rule": {"chain": chance.choice(CHAINS), "expr": statements}})
        kinds |= judge(nftables.base_chains(objects), chance)
    assert kinds >= EVERY_KIND
