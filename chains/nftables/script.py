"""Our table in nft's language, spelled as `nft list` prints it, so that a listing compares as text."""

from collections.abc import Iterable

from chains.addresses import ANY_PORT, Address, Destination, Network, spell, spell_network
from chains.ruleset import RELAY_MARK, Changes, Frame, Translations

TABLE = "kubeletdnat"

# A block is a map or a chain: its heading, and the lines between its braces.
Blocks = dict[str, list[str]]

# Just ahead of iptables' nat table (-100 and 100), as our iptables jump goes ahead of other rules.
DNAT_PRIORITY = -110
SNAT_PRIORITY = 90
_FILTER_PRIORITY = -150

_IP = {4: "ip", 6: "ip6"}
_MARK = f"{RELAY_MARK:#010x}"
_IS_RELAYED = f"ct mark & {_MARK} == {_MARK}"


def map_name(family: int) -> str:
    return f"dnat{family}"


def maps(frame: Frame) -> Blocks:
    port = "" if frame.inbound else " . inet_service"
    return {f"map {map_name(n)}": [f"type ipv{n}_addr{port} : ipv{n}_addr"] for n in frame.families}


def chains(frame: Frame) -> Blocks:
    hooked = [
        ("translate", "nat", "prerouting" if frame.inbound else "output", DNAT_PRIORITY, _translate(frame)),
        ("hide", "nat", "postrouting", SNAT_PRIORITY, _hide(frame)),
        ("relay", "filter", "forward", _FILTER_PRIORITY, _relay(frame)),
        ("seal", "filter", "prerouting", _FILTER_PRIORITY, _seal(frame)),
    ]
    return {
        f"chain {name}": [f"type {kind} hook {hook} priority {priority}; policy accept;", *rules]
        for name, kind, hook, priority, rules in hooked
        if rules
    }


def _translate(frame: Frame) -> list[str]:
    port = "" if frame.inbound else " . tcp dport"
    lookups = [f"dnat {_IP[n]} to {_IP[n]} daddr{port} map @{map_name(n)}" for n in frame.families]
    if not frame.inbound:
        return lookups
    return [
        f'iifname != "{frame.interface}" return',
        *(f"{_match('daddr', net)} ct mark set ct mark | {_MARK}" for net in frame.guarded + frame.relayed),
        *lookups,
        # A lookup that matches ends the chain, so only strays get here.
        *(f"{_match('daddr', net)} ct mark set ct mark & {~RELAY_MARK % 2**32:#x}" for net in frame.guarded),
    ]


def _hide(frame: Frame) -> list[str]:
    leaving = f'oifname "{frame.interface}"'
    rules = [f"{_IS_RELAYED} masquerade"] if frame.guarded or frame.relayed else []
    if frame.masquerade:
        rules += [f"{leaving} {_match('saddr', network)} return" for network in frame.keep_sources]
        rules += [f"meta nfproto ipv{n} {leaving} masquerade" for n in frame.families]
    return rules


def _relay(frame: Frame) -> list[str]:
    rules = [
        f'meta nfproto ipv{n} {side} "{frame.interface}" tcp option maxseg size > {frame.mss(n)} '
        f"tcp option maxseg size set {frame.mss(n)}"
        for n in frame.families
        for side in ("iifname", "oifname")
        if frame.path_mtu
    ]
    if frame.guarded:
        # A stream that began under the gateway before us has no mark.
        rules += ["ct state established,related return", f"{_IS_RELAYED} return"]
        arriving, guarded = f'iifname "{frame.interface}"', [_match("daddr", net) for net in frame.guarded]
        rules += [f"{arriving} {to} drop" for to in guarded]
        # That gateway's rules may still translate the address of a node that has gone.
        rules += [f"{arriving} ct original {to} drop" for to in guarded]
    return rules


def _seal(frame: Frame) -> list[str]:
    arriving = f'iifname "{frame.interface}"'
    return [f"{arriving} ct state established,related return", f"{arriving} drop"] if frame.sealed else []


def _match(field: str, network: Network) -> str:
    return f"{_IP[network.version]} {field} {spell_network(network)}"


def _key(destination: Destination) -> str:
    address = spell(destination.address)
    return address if destination.port == ANY_PORT else f"{address} . {destination.port}"


def element(destination: Destination, to: Address) -> str:
    return f"{_key(destination)} : {spell(to)}"


def declare(table: str, blocks: Blocks) -> str:
    body = "\n".join(
        f"\t{heading} {{\n" + "".join(f"\t\t{line}\n" for line in lines) + "\t}\n"
        for heading, lines in blocks.items()
    )
    return f"table inet {table} {{\n{body}}}\n"


def destroy(table: str) -> str:
    """Delete the table whether it exists or not. nft has a word for this only from 1.0.8."""
    return f"add table inet {table}\ndelete table inet {table}\n"


def add(table: str, translations: Iterable[tuple[Destination, Address]]) -> str:
    return _commands("add", table, ((key, element(key, to)) for key, to in translations))


def update(changes: Changes) -> str:
    """Not `add`, which commits nothing where another writer was first. We would count that commit as ours."""
    old = ((key, _key(key)) for key, change in changes.items() if change.before is not None)
    new = ((key, element(key, after)) for key, (_, after) in changes.items() if after is not None)
    return _commands("delete", TABLE, old) + _commands("create", TABLE, new)


def _commands(verb: str, table: str, items: Iterable[tuple[Destination, str]]) -> str:
    by_family: dict[int, list[str]] = {}
    for key, text in items:
        by_family.setdefault(key.address.version, []).append(text)
    return "".join(
        f"{verb} element inet {table} {map_name(family)} {{\n\t" + ",\n\t".join(texts) + "\n}\n"
        for family, texts in by_family.items()
    )


def whole_table(frame: Frame, translations: Translations) -> str:
    """A script for `nft -f` that puts the table in place of whatever was there."""
    ordered = sorted(translations.items(), key=lambda item: item[0].sort_key())
    return destroy(TABLE) + declare(TABLE, maps(frame) | chains(frame)) + add(TABLE, ordered)
