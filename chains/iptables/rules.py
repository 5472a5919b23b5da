"""Our rules, spelled as iptables-save prints them, so that a save compares as text."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from ipaddress import ip_network
from typing import NamedTuple

from chains.addresses import (
    ANY_PORT,
    Address,
    Destination,
    Network,
    host_network,
    parse_address,
    parse_destination,
    spell,
    spell_network,
)
from chains.iptables.save import Chains
from chains.ruleset import (
    RELAY_MARK,
    TRIAL_MARK,
    FixedRule,
    Frame,
    NodeFrame,
    OutboundFrame,
    Purpose,
    RelayFrame,
    Seal,
    closed_port,
    is_refusal,
)

TABLES = ("nat", "mangle")
BUILT_IN_CHAINS = ("PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING")

_TRANSLATION = re.compile(
    r"-d ([^/ ]+)/(?:32|128)(?: -p tcp -m tcp --dport ([0-9]{1,5}))? -j DNAT --to-destination (\S+)"
)
_BRANCH = re.compile(r"-d ([^/ ]+)/([0-9]{1,3}) -j KDNAT-[-0-9a-f]+")
_FLOW = re.compile(r"-d \S+ -p udp -m udp --sport \d+ (--dport \d+:\d+ -j DNAT .*|.* --random-fully)")
_OUR_CHAIN = re.compile(r"KDNAT-[0-9a-f]{4}-")
_MARK = f"{RELAY_MARK:#x}"
_IS_RELAYED = f"-m connmark --mark {_MARK}/{_MARK}"
_SPARE_TRIALS = f"-m mark --mark {TRIAL_MARK:#x} -j RETURN"

# A rule of ours in a built-in chain: that chain, and the rule.
Hook = tuple[str, str]


@dataclass
class Layout:
    """Our part of one table."""

    chains: Chains = field(default_factory=dict)
    hooks: list[Hook] = field(default_factory=list)
    # What each fixed rule is for, by its chain and its text. Empty for what was read from the kernel.
    meanings: dict[tuple[str, str], FixedRule] = field(default_factory=dict)

    def hook(self, hook: Hook, purpose: Purpose) -> None:
        self.hooks.append(hook)
        self.meanings[hook] = FixedRule(hook[1], purpose)


class _Chain(NamedTuple):
    """A fixed chain, and where it is called."""

    built_in: str
    match: str
    name: str
    purpose: Purpose  # of the call, and of each rule that has no other
    rules: list[FixedRule]


def prefix(chain: str) -> str:
    """How the names of our other chains begin. By this a restarted process knows them as its own."""
    return f"KDNAT-{hashlib.sha256(chain.encode()).hexdigest()[:4]}-"


def translation(destination: Destination, to: Address) -> str:
    address, port = destination
    tcp = "" if port == ANY_PORT else f" -p tcp -m tcp --dport {port}"
    target = closed_port(to.version) if port != ANY_PORT and is_refusal(to) else Destination(to, port)
    return f"-d {spell(address)}/{address.max_prefixlen}{tcp} -j DNAT --to-destination {target}"


def nodes_chain(chain: str) -> str:
    """The root of the tree that masquerades what pods send to nodes."""
    return f"{prefix(chain)}nodes"


def masquerade_to(_: Destination, node: Address) -> str:
    return f"-d {spell(node)}/{node.max_prefixlen} -j MASQUERADE"


def goes_last(rule: str) -> bool:
    """Whether this hook gives way to other programs' rules."""
    return bool(_OUR_CHAIN.match(target := jump_target(rule))) and target.endswith("-nodes")


def parse_translation(rule: str) -> tuple[Destination, Address] | None:
    """The inverse of `translation`. None for any rule that it could not have written."""
    if not (match := _TRANSLATION.fullmatch(rule)):
        return None
    address, to = parse_address(match[1]), parse_destination(match[3])
    if address is None or to is None:
        return None
    found = Destination(address, int(match[2] or ANY_PORT)), to.address
    return found if translation(*found) == rule else None


def parse_branch(rule: str) -> Network | None:
    """The network for which a chain of the tree jumps to another. None for any other rule."""
    match = _BRANCH.fullmatch(rule)
    if not match or (address := parse_address(match[1])) is None or int(match[2]) > address.max_prefixlen:
        return None
    return ip_network((address, int(match[2])), strict=False)


def is_of_a_flow(chain: str, rule: str) -> bool:
    """Whether we could have written this rule for some balancer."""
    if chain in BUILT_IN_CHAINS:
        return jump_target(rule).endswith("-flows")
    return chain.endswith("-flows") and bool(_FLOW.fullmatch(rule))


def jump_target(rule: str) -> str:
    """The chain or target that a rule ends in, if nothing follows it."""
    *_, option, target = ["", "", *rule.rsplit(" ", 2)]
    return target if option in ("-j", "-g") else ""


def fixed_rules(frame: Frame, family: int, table: str) -> Layout:
    """The frame. The chain of translations, which it jumps to, is laid out by `Tree`."""
    layout, is_carried = Layout(), family in frame.families
    if table == "mangle":
        chains = _filters(frame, family)
    else:
        chains = _flows(frame, family) + (_nat(frame, family) if is_carried else [])
    for built_in, match, suffix, purpose, rules in chains:
        if rules:
            name = prefix(frame.chain) + suffix
            layout.hook((built_in, f"{match}-j {name}"), purpose)
            layout.chains[name] = [rule.text for rule in rules]
            for rule in rules:
                layout.meanings[name, rule.text] = rule._replace(purpose=rule.purpose or purpose)
    if table == "nat" and is_carried and isinstance(frame, OutboundFrame):
        if not layout.hooks:
            layout.hook(_output_jump(frame.chain), Purpose.JUMP)
        layout.hook(_plain_masquerade(frame.interface), Purpose.MASQUERADE)
    if table == "nat" and is_carried and isinstance(frame, NodeFrame):
        for source in _from(frame.pod_networks, family):
            jump = f"{source}! -o {frame.interface} -j {nodes_chain(frame.chain)}"
            layout.hook(("POSTROUTING", jump), Purpose.MASQUERADE)
    return layout


def ours(saved: Chains, frame: Frame) -> Layout:
    """Pick out of a table what we wrote, in any role and under any name. The rest is other people's."""
    marked = {name for name in saved if _OUR_CHAIN.match(name)}
    roots = {frame.chain, *_former_roots(saved, marked, frame)}
    layout = Layout({name: rules for name, rules in saved.items() if name in roots or name in marked})
    # The two rules that we share with Kubermatic's controller have no mark of ours. The masquerade
    # could be anybody's, so it is ours only beside our chain, in the role that writes it.
    shared = [_output_jump(root) for root in roots]
    if any(root in saved and prefix(root) + "translate" not in saved for root in roots):
        shared += map(_plain_masquerade, (frame.interface, *frame.traces.interfaces))
    layout.hooks = [
        (name, rule)
        for name in BUILT_IN_CHAINS
        for rule in saved.get(name, ())
        if (name, rule) in shared or (jump_target(rule) in marked and '"' not in rule)
    ]
    return layout


def _former_roots(saved: Chains, marked: set[str], frame: Frame) -> Iterator[str]:
    """The chains of translations that we wrote under another name."""
    for caller in (name for name in marked if name.endswith(("-translate", "-remote"))):
        yield from (root for root in map(jump_target, saved[caller]) if caller.startswith(prefix(root)))
    for root in map(jump_target, saved.get("OUTPUT", ())):
        is_called_as_ours = root != frame.chain and _output_jump(root)[1] in saved["OUTPUT"]
        if is_called_as_ours and saved.get(root) and all(_is_ours(rule, frame) for rule in saved[root]):
            yield root


def _is_ours(rule: str, frame: Frame) -> bool:
    if found := parse_translation(rule):
        (_, port), to = found
        return port != ANY_PORT and (is_refusal(to) or any(to in each for each in frame.traces.networks))
    return parse_branch(rule) is not None


def _output_jump(chain: str) -> Hook:
    return "OUTPUT", f"-j {chain}"


def _plain_masquerade(interface: str) -> Hook:
    return "POSTROUTING", f"-o {interface} -j MASQUERADE"


def _nat(frame: Frame, family: int) -> list[_Chain]:
    if isinstance(frame, OutboundFrame):
        # Through one chain of ours, since nothing keeps two jumps of a built-in chain in order.
        return [_Chain("OUTPUT", "", "remote", Purpose.JUMP, _remote(frame, family))]
    if isinstance(frame, RelayFrame):
        translate, hide = _mark_and_translate(frame, family), [f"{_IS_RELAYED} -j MASQUERADE"]
    else:
        assert isinstance(frame, NodeFrame), "a router has only nftables"
        translate, leaving = [FixedRule(f"-j {frame.chain}")], f"-o {frame.interface}"
        hide = [f"{source}{leaving} -j RETURN" for source in _from(frame.pod_networks, family)]
        hide.append(f"{leaving} -j MASQUERADE")
    return [
        _Chain("PREROUTING", f"-i {frame.interface} ", "translate", Purpose.JUMP, translate),
        _Chain("POSTROUTING", "", "hide", Purpose.MASQUERADE, list(map(FixedRule, hide))),
    ]


def _filters(frame: Frame, family: int) -> list[_Chain]:
    arriving, leaving = f"-i {frame.interface} ", f"-o {frame.interface} "
    is_carried = family in frame.families
    clamp = f"-p tcp -m tcp --tcp-flags SYN,RST SYN -j TCPMSS --set-mss {frame.mss(family)}"
    if isinstance(frame, OutboundFrame):
        # Our own SYN limits what the other end sends, and its answer limits what we do.
        clamps = [FixedRule(clamp)] if frame.path_mtu and is_carried else []
        is_sealed = frame.seal == Seal.BOTH or (frame.seal and is_carried)
        seal = [FixedRule("-m conntrack ! --ctstate RELATED,ESTABLISHED -j DROP")] if is_sealed else []
        confine = _confine(frame, family) if frame.confines and is_carried else []
        return [
            _Chain("PREROUTING", arriving, "clamp-in", Purpose.FILTER, clamps),
            _Chain("POSTROUTING", leaving, "clamp-out", Purpose.FILTER, clamps),
            _Chain("PREROUTING", arriving, "seal", Purpose.FILTER, seal),
            _Chain("POSTROUTING", "", "confine", Purpose.FILTER, confine),
        ]
    guards = _guard(frame, family) if isinstance(frame, RelayFrame) else []
    clamps = [FixedRule(side + clamp) for side in (arriving, leaving) if frame.path_mtu]
    return [_Chain("FORWARD", "", "relay", Purpose.FILTER, clamps + guards)] if is_carried or guards else []


def _flows(frame: Frame, family: int) -> list[_Chain]:
    translate, hide = [], []
    for end, ports, source in frame.balancers:
        to, ours = [host_network(end.address)], f"-p udp -m udp --sport {source}"
        translate += _to(to, family, f"{ours} --dport {ports[0]}:{ports[-1]} -j DNAT --to-destination {end}")
        hide += _to(to, family, f"{ours} -m conntrack --ctstate DNAT -j MASQUERADE --random-fully")
    return [
        _Chain("OUTPUT", "", "flows", Purpose.FLOW, translate),
        _Chain("POSTROUTING", "", "hide-flows", Purpose.FLOW, hide),
    ]


def _mark_and_translate(frame: RelayFrame, family: int) -> list[FixedRule]:
    mark = "-j CONNMARK --set-xmark"
    relayed = (*frame.guarded, *frame.relayed, *(network for network, _ in frame.remapped))
    return [
        *_to(relayed, family, f"{mark} {_MARK}/{_MARK}"),
        FixedRule(f"-j {frame.chain}"),
        *_netmaps(frame, family, ""),
        # A translation that matches ends the walk, so only strays get here.
        *_to(frame.guarded, family, f"{mark} 0x0/{_MARK}"),
    ]


def _guard(frame: RelayFrame, family: int) -> list[FixedRule]:
    arriving = f"-i {frame.interface}"
    guarded = [network for network in frame.guarded if network.version == family]
    drops = [
        *_to(guarded, family, f"{arriving} -j DROP"),
        # The rules of the gateway before us may still translate the address of a node that has gone.
        *(
            FixedRule(f"{arriving} -m conntrack --ctorigdst {spell_network(each)} -j DROP", network=each)
            for each in guarded
        ),
    ]
    if frame.drops_unlisted:
        drops.append(FixedRule(f"{arriving} -j DROP"))
    # A stream that began under that gateway has no mark.
    passes = ["-m conntrack --ctstate RELATED,ESTABLISHED -j RETURN", f"{_IS_RELAYED} -j RETURN"]
    return [*map(FixedRule, passes), *drops] if drops else []


def _remote(frame: OutboundFrame, family: int) -> list[FixedRule]:
    rules = [
        # Only a SYN: conntrack takes any packet of a stream that it has not seen before for a new connection.
        *_netmaps(frame, family, "-p tcp -m tcp --tcp-flags SYN,ACK SYN "),
        # Any other may hold data for the seed or for the far end, so neither may have it.
        *_to(frame.closed, family, f"{_dialled_here(frame)}-j DNAT --to-destination {closed_port(family)}"),
    ]
    exempt = _exempt(frame, family, Purpose.EXEMPTION)
    routed = _to(frame.routed, family, "-j RETURN", Purpose.EXEMPTION)
    routed += _to(frame.tried, family, _SPARE_TRIALS, Purpose.EXEMPTION)
    return [*exempt, FixedRule(f"-j {frame.chain}"), *routed, *rules] if rules else []


def _dialled_here(frame: OutboundFrame) -> str:
    return f"-p tcp -m tcp --sport {frame.own_ports[0]}:{frame.own_ports[-1]} "


def _exempt(frame: OutboundFrame, family: int, purpose: Purpose) -> list[FixedRule]:
    rules = []
    for network, port in frame.exempt:
        rest = f"-p tcp -m tcp --dport {port} -j RETURN" if port else "-j RETURN"
        rules += _to([network], family, rest, purpose) if network else [FixedRule(rest, purpose)]
    return rules


def _netmaps(frame: Frame, family: int, match: str) -> Iterator[FixedRule]:
    for network, onto in frame.remapped:
        netmap = f"-j NETMAP --to {spell(onto.network_address)}/{onto.prefixlen}"
        yield from _to([network], family, match + netmap, Purpose.PREFIX)


def _confine(frame: OutboundFrame, family: int) -> list[FixedRule]:
    """Whatever the routes say, what is mapped leaves by the interface, and what is exempt does not."""
    leaving, drop_invalid = f"-o {frame.interface}", "-m conntrack --ctstate INVALID -j DROP"
    return [
        *_to(frame.confined, family, f"! {leaving} -m conntrack --ctstate DNAT -j DROP"),
        FixedRule("-m conntrack --ctstate RELATED,ESTABLISHED,DNAT -j RETURN"),
        *_to(frame.routed, family, f"{leaving} -j RETURN"),
        *_to(frame.tried, family, _SPARE_TRIALS),
        *_to((network for network, _ in frame.remapped), family, f"{leaving} -j DROP"),
        *_exempt(frame, family, Purpose.FILTER),
        *_to(frame.closed, family, f"{_dialled_here(frame)}{drop_invalid}"),
        FixedRule(f"! {leaving} {_dialled_here(frame)}! --tcp-flags FIN,RST NONE {drop_invalid}"),
    ]


def _to(
    networks: Iterable[Network], family: int, rest: str, purpose: Purpose | None = None
) -> list[FixedRule]:
    """A rule for packets to each network of the family."""
    return [
        FixedRule(_match("-d", each) + rest, purpose, each) for each in networks if each.version == family
    ]


def _from(networks: Iterable[Network], family: int) -> list[str]:
    return [_match("-s", network) for network in networks if network.version == family]


def _match(option: str, network: Network) -> str:
    """iptables-save leaves out one that matches everything."""
    return f"{option} {spell(network.network_address)}/{network.prefixlen} " if network.prefixlen else ""
