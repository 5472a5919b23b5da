"""Each backend says what a missing or surplus rule is for."""

from contextlib import closing
from dataclasses import replace
from ipaddress import ip_address, ip_network

from chains import choice
from chains.addresses import Destination
from chains.ruleset import Balancer, Exemption, OutboundFrame, Purpose, RelayFrame, Remap

PLACE = "node-access-dnat", "tun0", (4,)
SERVICES, PODS = (Remap(ip_network(f"10.{n}.0.0/16"), ip_network(f"250.{n}.0.0/16")) for n in (96, 244))


def opened(name, frame):
    return closing(choice.choose(name, choice.every_backend(frame, 512)).backend)


def test_the_rules_that_a_further_remote_network_lacks_name_that_network(host, backend):
    before = OutboundFrame(*PLACE, remapped=(SERVICES,), confined=(SERVICES.to,))
    after = replace(
        before, remapped=(SERVICES, PODS), confined=(SERVICES.to, PODS.to), exempt=(Exemption(port=53),)
    )
    with host.enter():
        with opened(backend, before) as kernel:
            kernel.replace({})
        with opened(backend, after) as kernel:
            missing = kernel.compare({}).missing
    assert {(rule.purpose, rule.network) for rule in missing} == {
        (Purpose.PREFIX, PODS.network),
        (Purpose.JUMP, PODS.network),
        (Purpose.FILTER, PODS.network),
        (Purpose.FILTER, PODS.to),
        (Purpose.EXEMPTION, None),
        (Purpose.FILTER, None),
    }


def test_the_rules_for_a_balancer_are_known_as_a_flows_and_a_stranger_among_them_is_not(host, backend):
    plain = RelayFrame(*PLACE, guarded=(ip_network("10.254.0.0/16"),))
    ends = (Destination(ip_address(each), 443) for each in ("192.0.2.1", "2001:db8::1"))
    balanced = replace(plain, balancers=tuple(Balancer(end, range(61000, 62024), 7838) for end in ends))
    with host.enter(), opened(backend, plain) as unaware, opened(backend, balanced) as aware:
        unaware.replace({})
        assert {rule.purpose for rule in aware.compare({}).missing} == {Purpose.FLOW}
        aware.replace({})
        assert {rule.purpose for rule in unaware.compare({}).surplus} == {Purpose.FLOW}

        if backend == "nftables":
            host.nft("add rule inet kubeletdnat flows udp dport 53 accept\n")
        else:
            host.sh(f"{backend} -t nat -A KDNAT-3a5f-flows -p udp --dport 53 -j ACCEPT")
        (stranger,) = (rule for rule in unaware.compare({}).surplus if rule.purpose is None)
        assert "dport 53" in stranger.text
