"""Reading nft's listings."""

import contextlib
import random
from ipaddress import ip_address

import pytest

from chains.addresses import Destination
from chains.errors import KernelError
from chains.nftables import listing
from chains.ruleset import Frame
from tests.unit.test_iptables_text import damaged

FRAME = Frame("node-access-dnat", "tun0", (4,), masquerade=True)
ONE, TWO = (Destination(ip_address(f"10.1.0.{n}"), 10250) for n in (1, 2))
TRANSLATIONS = {ONE: ip_address("10.254.0.1"), TWO: ip_address("10.254.0.2")}
LISTING = """\
table inet kubeletdnat {
	map dnat4 {
		type ipv4_addr . inet_service : ipv4_addr
		elements = { 10.1.0.2 . 10250 : 10.254.0.2,
			10.1.0.1 . 10250 : 10.254.0.1 }
	}

	chain translate {
		type nat hook output priority -110; policy accept;
		dnat ip to ip daddr . tcp dport map @dnat4
	}

	chain hide {
		type nat hook postrouting priority 90; policy accept;
		meta nfproto ipv4 oifname "tun0" masquerade
	}
}
"""


def compare(text):
    return listing.compare(listing.parse(text), FRAME, TRANSLATIONS)


def test_our_own_table_shows_no_difference():
    assert not compare(LISTING)


def test_an_edited_element_is_one_changed_translation():
    difference = compare(LISTING.replace(": 10.254.0.1", ": 10.254.9.9"))
    assert difference.translations == {ONE: (ip_address("10.254.9.9"), ip_address("10.254.0.1"))}
    assert difference.missing == difference.surplus == []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("kubeletdnat {\n", "kubeletdnat {\n\tflags dormant\n"),
        ("\t\tdnat ip", "\t\taccept\n\t\tdnat ip"),
        ("@dnat4\n", "@dnat4\n\t\tdnat ip to ip daddr . tcp dport map @dnat4\n"),
        ("\tchain hide", "\tchain theirs {\n\t}\n\n\tchain hide"),
        ("10.1.0.1 . 10250 :", '10.1.0.1 . 10250 comment "a, b }" :'),
        ("10.254.0.2,", "10.254.0.2, 10.1.0.9 . 0 : 10.254.0.9,"),
    ],
)
def test_anything_that_we_did_not_write_is_surplus(old, new):
    assert compare(LISTING.replace(old, new)).surplus


def test_a_listing_that_is_cut_anywhere_is_unreadable():
    for end in range(len(LISTING)):
        with pytest.raises(KernelError, match="incomplete"):
            listing.parse(LISTING[:end])


def test_any_damage_gives_a_difference_or_a_clear_error():
    rng, differing = random.Random(0), 0
    for _ in range(5000):
        with contextlib.suppress(KernelError):
            differing += bool(compare(damaged(LISTING, rng)))
    assert differing > 4000
