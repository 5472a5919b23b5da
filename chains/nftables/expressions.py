"""The instructions of nf_tables' virtual machine that our rules use, as in linux/netfilter/nf_tables.h."""

from chains.nftables.attributes import UNSET, Attributes, Implied, Value

NAME, _ARGUMENTS = 1, 2
# Each expression's attributes, in the order of their numbers. Those of later kernels do not count.
_PARAMETERS = {
    "bitwise": "sreg dreg len mask xor op data",
    "cmp": "sreg op data",
    "ct": "dreg key direction sreg",
    "dynset": "set set_id op sreg_key sreg_data timeout expr pad flags",
    "exthdr": "dreg type offset len flags op sreg",
    "immediate": "dreg data",
    "limit": "rate unit burst type flags",
    "lookup": "set sreg dreg set_id flags",
    "masq": "flags reg_proto_min reg_proto_max",
    "meta": "dreg key sreg",
    "nat": "type family reg_addr_min reg_addr_max reg_proto_min reg_proto_max flags",
    "payload": "dreg base offset len sreg csum_type csum_offset csum_flags",
}

VERDICT_REGISTER, REGISTER = 0, 1
EQUAL, UNEQUAL, AT_MOST, GREATER, AT_LEAST = 0, 1, 3, 4, 5
NETWORK_HEADER, TRANSPORT_HEADER = 1, 2
NFPROTO = {4: 2, 6: 10}
_VALUE, _VERDICT, _CODE = 1, 2, 1
_DNAT, MAPS_ADDRESSES = 1, 1


def expression(name: str, **arguments: Value) -> Attributes:
    numbers = {parameter: number for number, parameter in enumerate(_PARAMETERS[name].split(), 1)}
    given = {numbers[parameter]: value for parameter, value in arguments.items()}
    return {NAME: name, _ARGUMENTS: dict.fromkeys(numbers.values(), UNSET) | given}


def register_after(size: int) -> int:
    """Where a concatenation goes on. The kernel reports a register of 16 bytes where one begins there."""
    return REGISTER + size // 16 if size % 16 == 0 else 8 + size // 4


def meta(key: int) -> Attributes:
    return expression("meta", dreg=REGISTER, key=key)


def payload(base: int, offset: int, size: int, into: int = REGISTER) -> Attributes:
    return expression("payload", dreg=into, base=base, offset=offset, len=size)


def compare(value: bytes, operator: int = EQUAL) -> Attributes:
    return expression("cmp", sreg=REGISTER, op=operator, data={_VALUE: value})


def bitwise(mask: bytes, xor: bytes = b"") -> Attributes:
    size = len(mask)
    return expression(
        "bitwise",
        sreg=REGISTER,
        dreg=REGISTER,
        len=size,
        mask={_VALUE: mask},
        xor={_VALUE: xor or bytes(size)},
    )


def immediate(value: bytes, into: int = REGISTER) -> Attributes:
    return expression("immediate", dreg=into, data={_VALUE: value})


def verdict(code: int) -> Attributes:
    return expression(
        "immediate", dreg=VERDICT_REGISTER, data={_VERDICT: {_CODE: code.to_bytes(4, signed=True)}}
    )


def dnat(family: int, **more: Value) -> Attributes:
    """To the address in the register."""
    plain: dict[str, Value] = {
        "reg_addr_min": REGISTER,
        "reg_addr_max": Implied(REGISTER),
        "flags": Implied(MAPS_ADDRESSES),
    }
    return expression("nat", type=_DNAT, family=NFPROTO[family], **(plain | more))
