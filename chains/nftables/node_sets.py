"""The elements of our sets of the nodes' addresses."""

from collections.abc import Container, Iterator, Mapping
from ipaddress import ip_address

from chains.addresses import Address
from chains.nftables import elements
from chains.nftables.channel import DELETE, NEW, Channel, Command
from chains.nftables.layout import set_name
from chains.ruleset import Difference, FixedRule, Frame, Nodes, Purpose


def fill(table: str, frame: Frame, addresses: Nodes) -> Iterator[Command]:
    return update(table, frame, dict.fromkeys(addresses, True))


def update(table: str, frame: Frame, changes: Mapping[Address, bool]) -> Iterator[Command]:
    for n in frame.pod_families:
        for verb, is_new in ((DELETE, False), (NEW, True)):
            keys = (one.packed for one, came in changes.items() if came == is_new and one.version == n)
            yield from elements.write(verb, table, set_name(n), list(map(elements.item, keys)))


def compare(channel: Channel, frame: Frame, addresses: Nodes, declared: Container[str]) -> Difference:
    difference = Difference()
    for n in frame.pod_families:
        name, wanted = set_name(n), {one.packed for one in addresses if one.version == n}
        found = elements.read(channel, name) if name in declared else []
        held = {key for (key, _), is_plain in found if is_plain}
        difference.missing += [
            FixedRule(f"set {name}: {ip_address(key)}", Purpose.MASQUERADE) for key in sorted(wanted - held)
        ]
        difference.surplus += [
            FixedRule(f"set {name}: {ip_address(key) if len(key) in (4, 16) else key.hex() or '*'}")
            for (key, _), _ in found
            if key not in wanted
        ]
    return difference
