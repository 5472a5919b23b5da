"""Our rules, spelled as iptables-save prints them, so that a save compares as text."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from ipaddress import ip_network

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
from chains.ruleset import EPHEMERAL_PORTS, RELAY_MARK, Frame, closed_port, is_refusal

TABLES = ("nat", "mangle")
BUILT_IN_CHAINS = ("PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING")

_TRANSLATION = re.compile(
    r"-d ([^/ ]+)/(?:32|128)(?: -p tcp -m tcp --dport ([0-9]{1,5}))? -j DNAT --to-destination (\S+)"
)
_BRANCH = re.compile(r"-d ([^/ ]+)/([0-9]{1,3}) -j KDNAT-[-0-9a-f]+")
_OUR_CHAIN = re.compile(r"KDNAT-[0-9a-f]{4}-")
_MARK = f"{RELAY_MARK:#x}"
_IS_RELAYED = f"-m connmark --mark {_MARK}/{_MARK}"
_DIALLED_HERE = f"-p tcp -m tcp --sport {EPHEMERAL_PORTS[0]}:{EPHEMERAL_PORTS[-1]} "

# A rule of ours in a built-in chain: that chain, and the rule.
Hook = tuple[str, str]


@dataclass
class Layout:
    """Our part of one table."""

    chains: Chains = field(default_factory=dict)
    hooks: list[Hook] = field(default_factory=list)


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


def jump_target(rule: str) -> str:
    """The chain or target that a rule ends in, if nothing follows it."""
    *_, option, target = ["", "", *rule.rsplit(" ", 2)]
    return target if option in ("-j", "-g") else ""


def fixed_rules(frame: Frame, family: int, table: str) -> Layout:
    """The frame. The chain of translations, which it jumps to, is laid out by `Tree`."""
    layout = Layout()
    is_carried = family in frame.families

    def hook(built_in: str, match: str, name: str, rules: list[str]) -> None:
        if rules:
            layout.chains[prefix(frame.chain) + name] = rules
            layout.hooks.append((built_in, f"{match}-j {prefix(frame.chain)}{name}"))

    if table == "nat":
        flows = _flows(frame, family)
        hook("OUTPUT", "", "flows", [translate for translate, _ in flows])
        hook("POSTROUTING", "", "hide-flows", [hide for _, hide in flows])
    if not (is_carried or (table == "mangle" and (frame.seals_other_family or frame.drops_unlisted))):
        return layout
    arriving = f"-i {frame.interface} "
    if table == "mangle":
        hook("FORWARD", "", "relay", _relay(frame, family) if frame.inbound else [])
        # Our own SYN limits what the other end sends, and its answer limits what we do.
        clamp = [_clamp(frame, family)] if frame.path_mtu and is_carried and not frame.inbound else []
        hook("PREROUTING", arriving, "clamp-in", clamp)
        hook("POSTROUTING", f"-o {frame.interface} ", "clamp-out", clamp)
        hook("PREROUTING", arriving, "seal", _seal(frame))
        hook("POSTROUTING", "", "confine", _confine(frame, family) if is_carried else [])
    elif frame.inbound:
        hook("PREROUTING", arriving, "translate", _translate(frame, family))
        hook("POSTROUTING", "", "hide", _hide(frame, family))
        layout.hooks += [
            ("POSTROUTING", f"{source}! -o {frame.interface} -j {nodes_chain(frame.chain)}")
            for source in _matches("-s", frame.pod_networks, family)
        ]
    else:
        # Through one chain of ours, since nothing keeps two jumps of a built-in chain in order.
        hook("OUTPUT", "", "remote", _remote(frame, family))
        layout.hooks += [] if layout.hooks else [_output_jump(frame.chain)]
        layout.hooks += [_plain_masquerade(frame.interface)] if frame.masquerade else []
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


def _translate(frame: Frame, family: int) -> list[str]:
    mark = "-j CONNMARK --set-xmark"
    relayed = (*frame.guarded, *frame.relayed, *(network for network, _ in frame.remapped))
    return [
        *(f"{to}{mark} {_MARK}/{_MARK}" for to in _matches("-d", relayed, family)),
        f"-j {frame.chain}",
        *_netmaps(frame, family, ""),
        # A translation that matches ends the walk, so only strays get here.
        *(f"{to}{mark} 0x0/{_MARK}" for to in _matches("-d", frame.guarded, family)),
    ]


def _flows(frame: Frame, family: int) -> list[tuple[str, str]]:
    return [
        (
            f"{ours} --dport {ports[0]}:{ports[-1]} -j DNAT --to-destination {end}",
            f"{ours} -m conntrack --ctstate DNAT -j MASQUERADE --random-fully",
        )
        for end, ports, source in frame.balancers
        for to in _matches("-d", (host_network(end.address),), family)
        for ours in [f"{to}-p udp -m udp --sport {source}"]
    ]


def _remote(frame: Frame, family: int) -> list[str]:
    refuse = f"-j DNAT --to-destination {closed_port(family)}"
    rules = [
        # Only a SYN: conntrack takes any packet of a stream that it has not seen before for a new connection.
        *_netmaps(frame, family, "-p tcp -m tcp --tcp-flags SYN,ACK SYN "),
        # Any other may hold data for the seed or for the far end, so neither may have it.
        *(f"{to}{_DIALLED_HERE}{refuse}" for to in _matches("-d", frame.closed, family)),
    ]
    routed = [f"{to}-j RETURN" for to in _matches("-d", frame.routed, family)]
    return [*_exempt(frame, family), f"-j {frame.chain}", *routed, *rules] if rules else []


def _exempt(frame: Frame, family: int) -> list[str]:
    return [
        f"{to}{f'-p tcp -m tcp --dport {port} ' if port else ''}-j RETURN"
        for network, port in frame.exempt
        for to in (_matches("-d", (network,), family) if network else [""])
    ]


def _netmaps(frame: Frame, family: int, match: str) -> list[str]:
    return [
        f"{to}{match}-j NETMAP --to {spell(onto.network_address)}/{onto.prefixlen}"
        for network, onto in frame.remapped
        for to in _matches("-d", (network,), family)
    ]


def _confine(frame: Frame, family: int) -> list[str]:
    """Whatever the routes say, what is mapped leaves by the interface, and what is exempt does not."""
    if not frame.confines:
        return []
    networks = _matches("-d", tuple(network for network, _ in frame.remapped), family)
    transits = _matches("-d", tuple(onto for _, onto in frame.remapped), family)
    drop_invalid = "-m conntrack --ctstate INVALID -j DROP"
    return [
        *(f"{to}! -o {frame.interface} -m conntrack --ctstate DNAT -j DROP" for to in transits),
        "-m conntrack --ctstate RELATED,ESTABLISHED,DNAT -j RETURN",
        *(f"{to}-o {frame.interface} -j RETURN" for to in _matches("-d", frame.routed, family)),
        *(f"{to}-o {frame.interface} -j DROP" for to in networks),
        *_exempt(frame, family),
        *(f"{to}{_DIALLED_HERE}{drop_invalid}" for to in _matches("-d", frame.closed, family)),
        f"! -o {frame.interface} {_DIALLED_HERE}! --tcp-flags FIN,RST NONE {drop_invalid}",
    ]


def _hide(frame: Frame, family: int) -> list[str]:
    leaving = f"-o {frame.interface}"
    rules = [f"{_IS_RELAYED} -j MASQUERADE"] if frame.guarded or frame.relayed else []
    if frame.masquerade:
        rules += [f"{source}{leaving} -j RETURN" for source in _matches("-s", frame.keep_sources, family)]
        rules.append(f"{leaving} -j MASQUERADE")
    return rules


def _clamp(frame: Frame, family: int) -> str:
    return f"-p tcp -m tcp --tcp-flags SYN,RST SYN -j TCPMSS --set-mss {frame.mss(family)}"


def _relay(frame: Frame, family: int) -> list[str]:
    rules = [f"{side} {frame.interface} {_clamp(frame, family)}" for side in ("-i", "-o") if frame.path_mtu]
    if (guarded := _matches("-d", frame.guarded, family)) or frame.drops_unlisted:
        # A stream that began under the gateway before us has no mark.
        rules += ["-m conntrack --ctstate RELATED,ESTABLISHED -j RETURN", f"{_IS_RELAYED} -j RETURN"]
        rules += [f"{to}-i {frame.interface} -j DROP" for to in guarded]
        # That gateway's rules may still translate the address of a node that has gone.
        rules += [
            f"-i {frame.interface} -m conntrack --ctorigdst {spell_network(network)} -j DROP"
            for network in frame.guarded
            if network.version == family
        ]
        rules += [f"-i {frame.interface} -j DROP"] if frame.drops_unlisted else []
    return rules


def _seal(frame: Frame) -> list[str]:
    return ["-m conntrack ! --ctstate RELATED,ESTABLISHED -j DROP"] if frame.sealed else []


def _matches(option: str, networks: tuple[Network, ...], family: int) -> list[str]:
    """A match for each network of the family. iptables-save leaves out one that matches everything."""
    return [
        f"{option} {spell(network.network_address)}/{network.prefixlen} " if network.prefixlen else ""
        for network in networks
        if network.version == family
    ]
