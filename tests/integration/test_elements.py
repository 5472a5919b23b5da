"""Element updates, written to the kernel and read back."""

import random
from contextlib import closing
from ipaddress import IPv4Address, IPv6Address

import pytest

from chains.addresses import ANY_PORT, Destination
from chains.errors import KernelError
from chains.nftables.backend import Nftables
from chains.nftables.elements import MOST_CHANGES
from chains.ruleset import Change, NodeFrame, OutboundFrame, changes_between

FIRST = {4: IPv4Address("10.1.0.1"), 6: IPv6Address("2001:db8::1")}
HERE, THERE = IPv4Address("10.254.0.1"), IPv4Address("10.254.0.2")


def opened(*, inbound=False):
    return closing(Nftables((NodeFrame if inbound else OutboundFrame)("node-access-dnat", "tun0", (4, 6))))


@pytest.mark.parametrize("inbound", [False, True])
def test_any_sequence_of_updates_leaves_what_it_should_and_is_not_taken_for_drift(host, inbound):
    chance = random.Random(1)
    ports = [ANY_PORT] if inbound else [1, 10250, 65535]
    keys = [Destination(first + n, port) for first in FIRST.values() for n in range(6) for port in ports]
    with host.enter(), opened(inbound=inbound) as backend:
        backend.watch()
        backend.replace(before := {})
        for _ in range(60):
            after = {key: key.address + chance.randrange(3) for key in keys if chance.random() < 0.5}
            backend.update(changes_between(before, after))
            assert not backend.compare(after)
            before = after
        assert not backend.touched()


@pytest.mark.parametrize("count", [MOST_CHANGES, MOST_CHANGES + 1])
def test_the_longest_update_is_one_transaction(host, count):
    before, after = ({Destination(FIRST[6] + n, 1): FIRST[6] + to for n in range(count)} for to in (0, 1))
    with host.enter(), opened() as backend:
        backend.replace(before)
        writes = host.writes()
        backend.update(changes_between(before, after))
        assert host.writes() == writes + 1
        assert not backend.compare(after)


def test_an_update_that_the_kernel_refuses_in_part_changes_nothing_and_spoils_no_later_one(host):
    held, absent, new = (Destination(FIRST[4] + n, 10250) for n in range(3))
    with host.enter(), opened() as backend:
        backend.replace({held: HERE})
        with pytest.raises(KernelError, match="table inet kubeletdnat: No such file"):
            backend.update({absent: Change(HERE, None), held: Change(None, THERE), new: Change(None, THERE)})
        assert not backend.compare({held: HERE})

        backend.update({new: Change(None, THERE)})
        assert not backend.compare({held: HERE, new: THERE})


@pytest.mark.parametrize("count", [1, MOST_CHANGES + 1])
def test_a_writer_that_makes_our_change_first_hides_nothing_else(host, count):
    wanted = {Destination(FIRST[4] + n, 10250): HERE for n in range(count)}
    with host.enter(), opened() as ours, opened() as theirs:
        ours.watch()
        ours.replace({})
        theirs.replace(wanted | {Destination(FIRST[4], 22): THERE})
        with pytest.raises(KernelError, match="File exists"):
            ours.update(changes_between({}, wanted))
        assert ours.touched()
