"""What we send over netlink is what nft makes of our text, and we see whatever else is in our table."""

from contextlib import closing
from dataclasses import replace
from ipaddress import ip_address, ip_network

import pytest

from chains import nfnetlink
from chains.addresses import ANY_PORT, Destination
from chains.netlink import decode
from chains.nftables import commands, layout, script
from chains.nftables import statements as say
from chains.nftables.backend import Nftables
from chains.nftables.channel import CHAINS, GET, RULES, SETS, Channel
from chains.nftables.objects import Chain, Set
from chains.ruleset import Balancer, Exemption, NodeFrame, OutboundFrame, RelayFrame, Remap, RouterFrame, Seal
from kubeletdnat.plan.seed import INITIATION

TABLE = "inet kubeletdnat"
V4 = tuple(map(ip_network, ["10.254.0.0/16", "10.128.0.0/9", "10.0.0.1/32", "0.0.0.0/0"]))
V6 = tuple(map(ip_network, ["fd00:254::/64", "fd00::/61", "fd00::1/128", "::/0"]))
PLAIN = OutboundFrame("node-access-dnat", "tun0", (4,))
BOTH_FAMILIES = ("node-access-dnat", "fifteen-letters", (4, 6))
DUAL = OutboundFrame(*BOTH_FAMILIES)
REMAPS = tuple(
    Remap(ip_network(one), ip_network(other))
    for one, other in [
        ("10.96.0.0/12", "250.96.0.0/12"),
        ("10.244.0.0/16", "250.244.0.0/16"),
        ("10.0.0.1/32", "250.0.0.1/32"),
        ("fd00:96::/108", "fc00:96::/108"),
    ]
)
EXEMPT = (Exemption(port=53), Exemption(V4[1]), Exemption(V4[2], 443), Exemption(V6[2], 5432))
FRAMES = {
    "control plane with remote networks": replace(
        DUAL, remapped=REMAPS, exempt=EXEMPT, confined=V4[:2] + V6[:1], tried=V4[:1] + V6[:1]
    ),
    "gateway with remote networks": RelayFrame(*BOTH_FAMILIES, guarded=V4[:1], remapped=REMAPS),
    "gateway behind balancers": RelayFrame(
        *("node-access-dnat", "tun0", (4,)),
        guarded=V4[:1],
        is_strict=True,
        balancers=tuple(
            Balancer(Destination(ip_address(each), 443), range(61000, 62024), 7838)
            for each in ("192.0.2.1", "2001:db8::1")
        ),
    ),
    "control plane": PLAIN,
    "control plane that refuses": replace(DUAL, refuses=True, refused_networks=V4 + V6),
    "sealed control plane": replace(DUAL, seal=Seal.CARRIED, path_mtu=1400),
    "gateway": RelayFrame(*BOTH_FAMILIES, guarded=V4 + V6, relayed=V4, path_mtu=1280),
    "node": NodeFrame(*BOTH_FAMILIES, pod_networks=V4 + V6),
    "router": RouterFrame("node-access-dnat", "tun0", (), port=7838, admission=INITIATION),
}
# Handles and positions tell only the order of writing.
INCIDENTAL = {CHAINS: {2}, RULES: {3, 6}, SETS: {16}}


def translations(frame):
    port = 10250 if isinstance(frame, OutboundFrame) else ANY_PORT
    pairs = {4: ("10.1.0.1", "10.254.0.1"), 6: ("2001:db8::1", "fd00:254::1")}
    return {Destination(ip_address(pairs[n][0]), port): ip_address(pairs[n][1]) for n in frame.families}


def in_the_kernel(host):
    with host.enter(), nfnetlink.open_socket() as netlink:
        return [
            {kind: value for kind, value in decode(found).items() if kind not in incidental}
            for objects, incidental in INCIDENTAL.items()
            for found in nfnetlink.dump(netlink, objects + GET, nfnetlink.INET)
        ]


@pytest.mark.parametrize("role", FRAMES)
def test_we_write_byte_for_byte_what_nft_does_and_each_reads_the_other(lab, role):
    frame, ours, theirs = FRAMES[role], lab.host("ours"), lab.host("theirs")
    wanted = translations(frame)
    theirs.nft(script.whole_table(frame, wanted))
    with ours.enter(), closing(Nftables(frame)) as backend:
        backend.check()
        assert not backend.holds_rules()
        backend.replace(wanted)
    assert in_the_kernel(ours) == in_the_kernel(theirs)
    listed = ours.run("nft", "--numeric-priority", "list", "table", *TABLE.split()).stdout
    lines = {line.strip() for line in listed.splitlines()}
    texts = [rule.text for block in layout.blocks(frame).values() for rule in block]
    # nft prints each property of a set on a line of its own.
    assert {line for text in texts for line in (text.split("; ") if "; size" in text else [text])} <= lines

    writes = theirs.writes()
    with theirs.enter(), closing(Nftables(frame)) as backend:
        assert not backend.replace(wanted)
    assert theirs.writes() == writes


def test_each_further_statement_is_what_nft_makes_of_its_words(lab):
    ours, theirs = lab.host("ours"), lab.host("theirs")
    sets = [Set("four", ("ipv4_addr",)), Set("six", ("ipv6_addr",))]
    hide = [
        say.rule(say.destination_in(4, "four", with_port=False), say.MASQUERADE),
        say.rule(say.destination_in(6, "six", with_port=False), say.MASQUERADE_RANDOMLY),
        say.rule(say.address("daddr", V4[2]), say.port("tcp", "dport", 443), say.RETURN),
        say.rule(say.port("udp", "sport", 51820), say.address("daddr", V6[0]), say.RETURN),
    ]
    shift = [say.rule(say.address("daddr", old), say.dnat_prefix(new)) for old, new in (V4[:2], V6[:2])]
    chains = [Chain("hide", "nat", "postrouting", 90, hide), Chain("shift", "nat", "output", -110, shift)]
    lines = ["add table inet t", *(f"add set inet t {each.name} {{ {each.text}; }}" for each in sets)]
    for chain in chains:
        lines.append(f"add chain inet t {chain.name} {{ {chain.text} }}")
        lines += [f"add rule inet t {chain.name} {rule.text}" for rule in chain.rules]
    theirs.nft("\n".join(lines) + "\n")
    with ours.enter(), closing(Channel()) as channel:
        channel.commit([*commands.begin("t", sets), *commands.hook("t", chains)])
    assert in_the_kernel(ours) == in_the_kernel(theirs)


LOOKUP = "dnat ip to ip daddr . tcp dport map @dnat4"
LEAVING = 'meta nfproto ipv4 oifname "tun0"'
REMADE = f"flush chain {TABLE} translate\ndelete map {TABLE} dnat4\nadd map {TABLE} dnat4"


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (f"insert rule {TABLE} translate tcp dport 22 accept", "chain translate: tcp dport 22 accept"),
        (f"add rule {TABLE} translate {LOOKUP}", "chain translate: (doubled or reordered rules)"),
        (f"add rule {TABLE} translate {LOOKUP} persistent", f"{LOOKUP} persistent"),
        (f"add rule {TABLE} hide {LEAVING} masquerade random", "masquerade random"),
        (f"add rule {TABLE} hide {LEAVING} counter masquerade", "counter packets 0"),
        (f"add chain {TABLE} wall {{ type filter hook output priority 0; policy drop; }}", "chain wall"),
        (f"add chain {TABLE} more\nadd rule {TABLE} more drop", "chain more: drop"),
        (f"chain {TABLE} hide {{ policy drop; }}", "priority 90; policy drop;"),
        (f"add counter {TABLE} theirs", "objects that are not ours: 1"),
        (f"add set {TABLE} theirs {{ type mark; }}", "set theirs"),
        (f"add table {TABLE} {{ flags dormant; }}", "table: flags dormant"),
        (f"{REMADE} {{ type ipv4_addr . inet_service : ipv4_addr; size 1; }}", "map dnat4: another"),
        (f"{REMADE} {{ type ether_addr : verdict; elements = {{ 2:0:0:0:0:1 : drop }}; }}", "element: 02"),
        (f'add element {TABLE} dnat4 {{ 10.9.9.9 . 1 comment "x" : 10.0.0.1 }}', "element: 10.9.9.9:1"),
        (f"add element {TABLE} dnat4 {{ 10.9.9.9 . 0 : 10.0.0.1 }}", "element: 10.9.9.9 : 10.0.0.1"),
        (f"add element {TABLE} dnat4 {{ * : 10.0.0.1 }}", "element: *"),
    ],
)
def test_whatever_we_did_not_write_is_named_and_removed(host, damage, words):
    with host.enter(), closing(Nftables(PLAIN)) as backend:
        backend.replace(translations(PLAIN))
        healthy = host.netfilter()
        host.nft(f"{damage}\n")
        assert words in "\n".join(map(str, backend.compare(translations(PLAIN)).surplus))
        backend.replace(translations(PLAIN))
    assert host.netfilter() == healthy


def test_without_a_working_nft_a_strangers_rule_goes_by_its_handle(host):
    with host.enter(), closing(Nftables(PLAIN)) as backend:
        backend.replace({})
        handle = (
            host.sh(f"nft --echo --handle insert rule {TABLE} hide counter accept").split("# ")[1].strip()
        )
        host.shim("nft", "kill -SEGV $$")
        (stranger,) = backend.compare({}).surplus
        assert stranger.text == f"chain hide: a rule of [counter immediate] # {handle}"
