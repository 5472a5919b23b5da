"""Remote networks: their flags, their default transit networks, and the mapping there and back."""

import re
from ipaddress import IPv4Network, IPv6Network, ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chains.addresses import Destination
from kubeletdnat.cli import parser
from kubeletdnat.config import remote, sources
from kubeletdnat.errors import InputError
from kubeletdnat.plan import fixed

PRIVATE = ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fd00::/8"]


def configure(flags):
    arguments = ["run", "--node-access-network", "10.254.0.0/16", *flags.split()]
    config = sources.build(parser.parse(arguments).given, {})
    config.check()
    return config


@st.composite
def private_networks(draw):
    outer = ip_network(draw(st.sampled_from(PRIVATE)))
    address = outer[draw(st.integers(0, outer.num_addresses - 1))]
    length = draw(st.integers(outer.prefixlen, outer.max_prefixlen))
    return (IPv4Network if outer.version == 4 else IPv6Network)((address, length), strict=False)


@pytest.mark.parametrize(
    ("network", "transit"),
    [
        ("10.96.0.0/12", "250.96.0.0/12"),
        ("172.25.0.0/16", "251.25.0.0/16"),
        ("192.168.0.0/16", "252.168.0.0/16"),
        ("100.64.0.0/13", "253.64.0.0/13"),
        ("fd00:10:96::/112", "fc00:10:96::/112"),
    ],
)
def test_the_default_transit_networks_are_a_format(network, transit):
    assert remote.remote_network(network) == (ip_network(network), ip_network(transit))


@given(private_networks(), private_networks())
def test_default_transit_networks_overlap_only_if_their_networks_do(one, other):
    transits = [remote.remote_network(str(network)).to for network in (one, other)]
    assert transits[0].overlaps(transits[1]) == one.overlaps(other)


@given(private_networks(), st.integers(0, 2**128), st.integers(1, 65535))
def test_the_gateway_maps_back_what_the_control_plane_maps(network, offset, port):
    near, far = (
        fixed.frame(configure(f"--remote-network {network} --role {role}"))
        for role in ("control-plane", "gateway")
    )
    address = network[offset % network.num_addresses]
    transit = near.remap(Destination(address, port))
    assert (transit is None) == (port in (53, 2379))
    assert transit is None or far.remap(Destination(transit, port)) == address


@given(st.text(max_size=30) | st.from_regex(r"[0-9a-f:./=\[\]]{1,30}", fullmatch=True))
def test_any_text_is_a_value_or_a_plain_refusal(text):
    for flag in ("--remote-network", "--keep-local"):
        try:
            config = sources.build(parser.parse(["run", f"{flag}={text}"]).given, {})
        except InputError as error:
            assert flag in str(error)  # noqa: PT017
        else:
            assert config.remote_networks or config.keep_local


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--remote-network 203.0.113.0/24", "give one, as in 203.0.113.0/24=CIDR"),
        ("--remote-network 10.96.0.0/12=240.0.0.0/16", "must be an IPv4 /12"),
        ("--remote-network 10.96.0.0/12=fc00::/12", "must be an IPv4 /12"),
        ("--remote-network 10.1.0.0/16=127.1.0.0/16", "cannot be routed"),
        ("--remote-network 10.1.0.0/16=10.254.0.0/16", "overlaps --node-access-network 10.254.0.0/16"),
        ("--remote-network 10.1.0.0/16=10.1.0.0/16", "overlaps --remote-network 10.1.0.0/16"),
        ("--remote-network 10.0.0.0/9,172.16.0.0/12=250.96.0.0/12", "overlaps the transit network of 172.16"),
        ("--remote-network 10.0.0.0/8 --route 10.0.0.0/8", "which needs no route"),
        ("--remote-network 10.1.0.0/16,10.1.0.0/16=240.1.0.0/16", "has two transit networks"),
        ("--remote-network 10.1.0.0/16 --route 10.1.2.0/24", "which needs no route"),
        ("--remote-network 10.1.0.0/16 --wireguard --role node --node-name n", "not for --role node"),
        ("--keep-local :80 --wireguard --role node --node-name n", "not for --role node"),
        ("--remote-network 64.0.0.0/2=128.0.0.0/2", "64.0.0.0/2 cannot be routed"),
        ("--remote-network 10.1.0.0/16=0.0.0.0/16", "0.0.0.0/16 cannot be routed"),
        ("--keep-local :0", "from 1 to 65535"),
        ("--keep-local etcd:2379", "not a CIDR, ADDRESS:PORT or :PORT"),
    ],
)
def test_a_mistake_is_named(flags, complaint):
    with pytest.raises(InputError, match=re.escape(complaint)):
        configure(flags)


@given(private_networks(), private_networks(), st.integers(0, 2**128))
def test_nested_networks_are_accepted_and_map_as_each_does_alone(one, other, offset):
    dialled = Destination(one[offset % one.num_addresses], 443)
    both, alone = (fixed.frame(configure(f"--remote-network {each}")) for each in (f"{one},{other}", one))
    assert both.remap(dialled) == alone.remap(dialled)


@pytest.mark.parametrize(
    ("flags", "networks"),
    [
        ("private", PRIVATE[:4]),
        ("private --node-access-network fd00:254::/64 --wireguard", PRIVATE),
        ("private,fd00:96::/108", [*PRIVATE, "fd00:96::/108"]),
        ("203.0.113.0/24=240.0.0.0/24,private", [*PRIVATE[:4], "203.0.113.0/24"]),
        ("private,10.0.0.0/8=240.0.0.0/8", [*PRIVATE[1:4], "10.0.0.0/8"]),
        ("private --route 10.1.0.0/16 --wireguard --cluster-cidr 10.244.0.0/16", PRIVATE[:4]),
        ("private --wireguard --member-network 100.100.0.0/24 --endpoint 10.0.0.1", PRIVATE[:4]),
        ("private --route 100.64.0.0/10", PRIVATE[:3]),
        ("private --route 100.64.0.0/10 --role gateway", PRIVATE[:4]),
        ("private --wireguard --cluster-cidr 100.64.0.0/10 --role gateway", PRIVATE[:3]),
    ],
)
def test_private_is_every_private_range_that_has_no_other_way(flags, networks):
    assert [str(network) for network, _ in configure(f"--remote-network {flags}").remote_networks] == networks


def test_without_the_flags_nothing_is_kept_local():
    config = configure("--tunnel-endpoint 192.0.2.1")
    assert (config.kept_local, fixed.frame(config).exempt) == ((), ())
