"""The parts of a rule. Each knows its words in nft's language, and what nft 1.0.6 makes of those words."""

import socket
import sys
from typing import Literal, NamedTuple

from chains.addresses import Destination, Network, spell_network
from chains.nftables import expressions as vm
from chains.nftables.attributes import Attributes, Implied, Value
from chains.nftables.expressions import REGISTER, expression
from chains.ruleset import Purpose

Side = Literal["saddr", "daddr"]
Protocol = Literal["tcp", "udp"]

_IP = {4: "ip", 6: "ip6"}
ADDRESS_BYTES = {4: 4, 6: 16}
_ADDRESS_AT = {(4, "saddr"): 12, (4, "daddr"): 16, (6, "saddr"): 8, (6, "daddr"): 24}
_PORT_AT = {"sport": 0, "dport": 2}
_META = {"mark": 3, "iifname": 6, "oifname": 7, "nfproto": 15, "l4proto": 16}
_TCP_FLAGS_AT, _FIN, _SYN, _RST, _ACK = 13, 0x01, 0x02, 0x04, 0x10
_UDP_LENGTH_AT, _UDP_HEADER_BYTES = 4, 8
_DNATTED = 0x20
_CT_STATE, _CT_STATUS, _CT_MARK, _CT_DADDR = 0, 2, 3, {4: 20, 6: 22}
_INVALID, _ESTABLISHED, _RELATED, _ORIGINAL = 1, 2, 4, b"\0"
_INTERFACE_BYTES = 16
_MAPS_PORTS, _FULLY_RANDOM, _NETMAP = 0x2, 0x10, 0x40


class Statement(NamedTuple):
    text: str
    expressions: list[Attributes]
    # Matches that nft puts in unasked, once in a rule, before it looks into a header.
    needs: tuple["Statement", ...] = ()
    network: Network | None = None  # the destination that it matches
    purpose: Purpose | None = None  # if not that of its chain


def rule(*statements: Statement, purpose: Purpose | None = None) -> Statement:
    steps = {step.text: step for each in statements for step in (*each.needs, each)}
    text = " ".join(each.text for each in statements)
    expressions = [each for step in steps.values() for each in step.expressions]
    network = next((each.network for each in statements if each.network), None)
    return Statement(text, expressions, network=network, purpose=purpose)


def _word(number: int) -> bytes:
    """Marks and states are in the machine's own byte order."""
    return (number % 2**32).to_bytes(4, sys.byteorder)


# Matches


def family(version: int) -> Statement:
    test = [vm.meta(_META["nfproto"]), vm.compare(bytes([vm.NFPROTO[version]]))]
    return Statement(f"meta nfproto ipv{version}", test)


def _protocol(name: Protocol) -> Statement:
    number = socket.IPPROTO_TCP if name == "tcp" else socket.IPPROTO_UDP
    return Statement(f"meta l4proto {name}", [vm.meta(_META["l4proto"]), vm.compare(bytes([number]))])


def interface(side: Literal["iifname", "oifname"], name: str, *, negated: bool = False) -> Statement:
    test = vm.compare(name.encode().ljust(_INTERFACE_BYTES, b"\0"), vm.UNEQUAL if negated else vm.EQUAL)
    return Statement(f'{side} {"!= " * negated}"{name}"', [vm.meta(_META[side]), test])


def address(side: Side, network: Network) -> Statement:
    n = network.version
    test = [_load_address(n, side, _bytes_compared(network)), *_within(network)]
    text = f"{_IP[n]} {side} {spell_network(network)}"
    return Statement(text, test, (family(n),), network if side == "daddr" else None)


def destination_in(version: int, set_name: str, *, with_port: bool) -> Statement:
    key = _key(version, with_port=with_port)
    test = [*key.expressions, expression("lookup", set=set_name, sreg=REGISTER)]
    return Statement(f"{key.text} @{set_name}", test, key.needs)


def _key(version: int, *, with_port: bool) -> Statement:
    """Loads a packet's destination for a lookup."""
    text, load = f"{_IP[version]} daddr", _load_address(version, "daddr")
    if not with_port:
        return Statement(text, [load], (family(version),))
    into = vm.register_after(ADDRESS_BYTES[version])
    load_port = vm.payload(vm.TRANSPORT_HEADER, _PORT_AT["dport"], 2, into)
    return Statement(f"{text} . tcp dport", [load, load_port], (family(version), _protocol("tcp")))


def dialled(network: Network) -> Statement:
    """The destination before any translation."""
    load = expression("ct", dreg=REGISTER, key=_CT_DADDR[network.version], direction=_ORIGINAL)
    return Statement(f"ct original {address('daddr', network).text}", [load, *_within(network)], (), network)


def port(protocol: Protocol, side: Literal["sport", "dport"], number: int) -> Statement:
    test = [vm.payload(vm.TRANSPORT_HEADER, _PORT_AT[side], 2), vm.compare(number.to_bytes(2))]
    return Statement(f"{protocol} {side} {number}", test, (_protocol(protocol),))


def ports(protocol: Protocol, side: Literal["sport", "dport"], numbers: range) -> Statement:
    test = [
        vm.payload(vm.TRANSPORT_HEADER, _PORT_AT[side], 2),
        vm.compare(numbers[0].to_bytes(2), vm.AT_LEAST),
        vm.compare(numbers[-1].to_bytes(2), vm.AT_MOST),
    ]
    return Statement(f"{protocol} {side} {numbers[0]}-{numbers[-1]}", test, (_protocol(protocol),))


def udp_length_is_not(payload_bytes: int) -> Statement:
    length = _UDP_HEADER_BYTES + payload_bytes
    test = [vm.payload(vm.TRANSPORT_HEADER, _UDP_LENGTH_AT, 2), vm.compare(length.to_bytes(2), vm.UNEQUAL)]
    return Statement(f"udp length != {length}", test, (_protocol("udp"),))


def udp_opening_is_not(opening: bytes) -> Statement:
    test = [vm.payload(vm.TRANSPORT_HEADER, _UDP_HEADER_BYTES, len(opening)), vm.compare(opening, vm.UNEQUAL)]
    return Statement(f"@th,{8 * _UDP_HEADER_BYTES},{8 * len(opening)} != {int.from_bytes(opening):#x}", test)


def over_rate(rate: int) -> Statement:
    """Packets a second, with a tenth of a second's as a burst."""
    test = expression("limit", rate=rate.to_bytes(8), unit=(1).to_bytes(8), burst=rate // 10, type=0, flags=1)
    return Statement(f"limit rate over {rate}/second burst {rate // 10} packets", [test])


def source_over_rate(version: int, set_name: str, rate: int) -> Statement:
    """The set keeps a count for each source. In IPv6 that is a /64, which one subscriber has."""
    key, load, limit = f"{_IP[version]} saddr", [_load_address(version, "saddr")], over_rate(rate)
    if version == 6:
        key, load = f"{key} & ffff:ffff:ffff:ffff::", [*load, vm.bitwise(b"\xff" * 8 + bytes(8))]
    update = expression(
        "dynset", set=set_name, op=1, sreg_key=REGISTER, timeout=bytes(8), expr=limit.expressions[0]
    )
    return Statement(f"update @{set_name} {{ {key} {limit.text} }}", [*load, update], (family(version),))


def _load_address(version: int, side: Side, size: int = 0) -> Attributes:
    return vm.payload(vm.NETWORK_HEADER, _ADDRESS_AT[version, side], size or ADDRESS_BYTES[version])


def _bytes_compared(network: Network) -> int:
    """A prefix of whole bytes needs no mask. For any other this is 0."""
    return 0 if network.prefixlen % 8 else network.prefixlen // 8


def _within(network: Network) -> list[Attributes]:
    if size := _bytes_compared(network):
        return [vm.compare(network.network_address.packed[:size])]
    return [vm.bitwise(network.netmask.packed), vm.compare(network.network_address.packed)]


def _any_bit(text: str, key: int, bits: int) -> Statement:
    load = expression("ct", dreg=REGISTER, key=key)
    return Statement(text, [load, vm.bitwise(_word(bits)), vm.compare(_word(0), vm.UNEQUAL)])


def _tcp_flags(text: str, examined: int, operator: int, bits: int) -> Statement:
    load = vm.payload(vm.TRANSPORT_HEADER, _TCP_FLAGS_AT, 1)
    test = [load, vm.bitwise(bytes([examined])), vm.compare(bytes([bits]), operator)]
    return Statement(f"tcp flags {text}", test, (_protocol("tcp"),))


ESTABLISHED = _any_bit("ct state established,related", _CT_STATE, _ESTABLISHED | _RELATED)
INVALID = _any_bit("ct state invalid", _CT_STATE, _INVALID)
TRANSLATED = _any_bit("ct status dnat", _CT_STATUS, _DNATTED)
SYN = _tcp_flags("syn / syn,ack", _SYN | _ACK, vm.EQUAL, _SYN)
CLOSING = _tcp_flags("fin,rst", _FIN | _RST, vm.UNEQUAL, 0)
_LOAD_MARK = expression("ct", dreg=REGISTER, key=_CT_MARK)
_STORE_MARK = expression("ct", sreg=REGISTER, key=_CT_MARK)


def packet_mark(number: int) -> Statement:
    return Statement(f"meta mark {number:#010x}", [vm.meta(_META["mark"]), vm.compare(_word(number))])


def marked(bits: int) -> Statement:
    test = [_LOAD_MARK, vm.bitwise(_word(bits)), vm.compare(_word(bits))]
    return Statement(f"ct mark & {bits:#010x} == {bits:#010x}", test)


# Actions

RETURN = Statement("return", [vm.verdict(-5)])
DROP = Statement("drop", [vm.verdict(0)])
MASQUERADE = Statement("masquerade", [expression("masq")])
MASQUERADE_RANDOMLY = Statement("masquerade fully-random", [expression("masq", flags=_FULLY_RANDOM)])


def mark(bits: int) -> Statement:
    steps = [_LOAD_MARK, vm.bitwise(_word(~bits), xor=_word(bits)), _STORE_MARK]
    return Statement(f"ct mark set ct mark | {bits:#010x}", steps)


def unmark(bits: int) -> Statement:
    steps = [_LOAD_MARK, vm.bitwise(_word(~bits)), _STORE_MARK]
    return Statement(f"ct mark set ct mark & {~bits % 2**32:#010x}", steps)


def clamp_mss(most: int) -> Statement:
    size: dict[str, Value] = {"type": b"\2", "offset": 2, "len": 2, "op": 1}  # in the TCP option of that kind
    steps = [
        expression("exthdr", dreg=REGISTER, **size),
        vm.compare(most.to_bytes(2), vm.GREATER),
        vm.immediate(most.to_bytes(2)),
        expression("exthdr", sreg=REGISTER, **size),
    ]
    return Statement(f"tcp option maxseg size > {most} tcp option maxseg size set {most}", steps)


def dnat_by_map(version: int, map_name: str, *, with_port: bool) -> Statement:
    key = _key(version, with_port=with_port)
    steps = [
        *key.expressions,
        expression("lookup", set=map_name, sreg=REGISTER, dreg=REGISTER),
        vm.dnat(version),
    ]
    return Statement(f"dnat {_IP[version]} to {key.text} map @{map_name}", steps, key.needs)


def dnat_to(to: Destination) -> Statement:
    steps = [
        vm.immediate(to.address.packed),
        vm.immediate(to.port.to_bytes(2), REGISTER + 1),
        vm.dnat(
            to.address.version,
            reg_proto_min=REGISTER + 1,
            reg_proto_max=Implied(REGISTER + 1),
            flags=_MAPS_PORTS | vm.MAPS_ADDRESSES,
        ),
    ]
    return Statement(f"dnat {_IP[to.address.version]} to {to}", steps)


def dnat_prefix(to: Network) -> Statement:
    """Keeps the host part of the address. Needs Linux 5.8."""
    ends = dict.fromkeys((to.network_address, to.broadcast_address))  # one, for a single address
    steps = [vm.immediate(end.packed, register) for register, end in enumerate(ends, REGISTER)]
    steps.append(
        vm.dnat(to.version, reg_addr_max=REGISTER + len(ends) - 1, flags=_NETMAP | vm.MAPS_ADDRESSES)
    )
    return Statement(f"dnat {_IP[to.version]} prefix to {spell_network(to)}", steps)
