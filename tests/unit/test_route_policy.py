"""Which routes the plan asks for, and which it refuses."""

import random
from ipaddress import ip_address, ip_network

import pytest

from chains.addresses import Destination, parse_destination
from chains.ruleset import Change
from kubeletdnat.config import Config
from kubeletdnat.config.role import CONTROL_PLANE, GATEWAY, NODE
from kubeletdnat.plan.network import Link, LocalNetwork, Route
from kubeletdnat.plan.routes import GUARD_METRIC, METRIC, PROTOCOL, Unrouted, routing
from kubeletdnat.plan.topology import Peer

ACCESS, ACCESS6, SERVICES, PODS = map(
    ip_network, ("10.254.0.0/16", "fd00:254::/64", "10.96.0.0/12", "10.244.0.0/16")
)
TUNNEL, ETH0 = Link(7, "tun0", True, True, 1500, "tun", ""), 2
INSIDE = ip_address("10.96.0.10")
ENDPOINT = Destination(INSIDE, 443)
PEER = Peer("worker", "key", frozenset(), ENDPOINT)


def foreign(network, link=ETH0, *gateways):
    return Route(ip_network(network), link, 0, 3, gateways)


def decide(api=(), peers=(), local=None, **flags):
    config = Config(**{"access_networks": (ACCESS,), "routes": (SERVICES,), **flags})
    return routing(config, LocalNetwork(**{"tunnel": TUNNEL, **(local or {})}), api, peers)


def routed(decision):
    return {route.network for route in decision.routes}


def test_each_network_gets_a_guard_and_then_a_route_that_wins_over_it():
    assert decide().routes == (
        *(Route(network, None, GUARD_METRIC, PROTOCOL) for network in (ACCESS, SERVICES)),
        *(Route(network, TUNNEL.number, METRIC, PROTOCOL) for network in (ACCESS, SERVICES)),
    )
    assert METRIC < GUARD_METRIC


@pytest.mark.parametrize("tunnel", [None, TUNNEL._replace(is_up=False)])
def test_without_the_tunnel_only_the_guards_stand(tunnel):
    assert decide(local={"tunnel": tunnel}).routes == decide().routes[:2]


@pytest.mark.parametrize("flags", [{"role": GATEWAY}, {"no_routes": True}])
def test_a_gateway_and_no_routes_get_none_and_refuse_none(flags):
    decision = decide(api=[ENDPOINT], **flags)
    assert (decision.routes, decision.refusals) == ((), ())


def test_a_mesh_routes_the_pods_and_a_node_the_members_too():
    mesh = {"wireguard": True, "cluster_cidrs": (PODS,), "routes": ()}
    assert routed(decide(**mesh)) == {ACCESS, PODS, ip_network("244.254.0.0/16")}
    assert routed(decide(**mesh, role=NODE)) == {ACCESS, PODS, ip_network("198.19.0.0/16")}


NEEDS = {
    "the API server": {"api": [ENDPOINT]},
    "a tunnel endpoint": {"tunnel_endpoints": (ENDPOINT,)},
    "the endpoint of worker": {"peers": [PEER]},
    "the default gateway": {"local": {"routes": (foreign("0.0.0.0/0", ETH0, INSIDE),)}},
    "this pod's own address": {"local": {"addresses": (INSIDE,)}},
    "a name server of /etc/resolv.conf": {"local": {"name_servers": (INSIDE,)}},
}


@pytest.mark.parametrize("what", NEEDS)
def test_a_route_that_would_cut_us_off_is_refused_and_the_others_stay(what):
    decision = decide(**NEEDS[what])
    assert decision.conflicts == {SERVICES: f"a route to {SERVICES} would capture {what} at {INSIDE}"}
    assert routed(decision) == {ACCESS}


def test_a_node_may_live_in_a_routed_network_and_use_its_name_server():
    assert not decide(role=NODE, local={"addresses": (INSIDE,), "name_servers": (INSIDE,)}).refusals


def test_the_pod_may_have_an_address_in_the_access_network():
    assert not decide(local={"addresses": (ACCESS[1],)}).refusals


@pytest.mark.parametrize(("other", "is_safe"), [("10.96.0.0/12", True), ("10.0.0.0/8", False)])
def test_a_name_server_is_safe_behind_a_route_that_wins_over_ours(other, is_safe):
    decision = decide(local={"name_servers": (INSIDE,), "routes": (foreign(other),)})
    assert (SERVICES in routed(decision)) == is_safe


def test_a_default_gateway_in_the_tunnel_is_no_conflict():
    assert not decide(local={"routes": (foreign("0.0.0.0/0", TUNNEL.number, INSIDE),)}).refusals


def test_without_a_route_flag_no_peer_can_take_a_route_away():
    assert not decide(routes=(), peers=[PEER._replace(endpoint=Destination(ACCESS[1], 1))]).refusals


def test_while_ipv6_is_off_ipv4_goes_on():
    decision = decide(access_networks=(ACCESS, ACCESS6), local={"ipv6_is_off": "a sysctl"})
    assert (routed(decision), decision.conflicts) == ({ACCESS, SERVICES}, {})
    assert decision.refusals == (f"{ACCESS6} cannot be routed while IPv6 is off (a sysctl)",)


# The properties: few networks and addresses, so that most states hold a conflict.

NETWORKS = [*map(ip_network, ("10.1.0.0/16", "10.1.1.0/24", "10.2.0.0/16", "10.3.0.1/32", "2001:db8:1::/48"))]
ADDRESSES = [
    *map(ip_address, ("10.1.1.1", "10.1.2.1", "10.2.0.1", "10.3.0.1", "10.254.0.1", "192.0.2.1")),
    *map(ip_address, ("2001:db8:1::1", "2001:db8:2::1")),
]


def some(rng, things, most=2):
    return tuple(rng.sample(things, rng.randint(0, most)))


def any_world(rng):
    config = Config(
        role=rng.choice([CONTROL_PLANE] * 4 + [GATEWAY, NODE]),
        access_networks=rng.choice([(ACCESS,), (ACCESS, ACCESS6)]),
        routes=some(rng, NETWORKS, 3),
        no_routes=rng.random() < 0.1,
    )
    others = [foreign(network) for network in some(rng, NETWORKS)]
    prefixes = {}
    for network, *_ in others:
        prefixes.setdefault((network.version, network.prefixlen), set()).add(int(network.network_address))
    for everything in some(rng, ["0.0.0.0/0", "::/0"], 1):
        others.append(foreign(everything, rng.choice([ETH0, TUNNEL.number]), *some(rng, ADDRESSES, 1)))
    return config, LocalNetwork(
        rng.choice([TUNNEL, TUNNEL._replace(is_up=False), None]),
        tuple(others),
        prefixes,
        addresses=some(rng, ADDRESSES, 1),
        name_servers=some(rng, ADDRESSES, 1),
        underlay_mtu=1500,
        ipv6_is_off=rng.choice(["", "", "off"]),
    )


def is_harmless(network, config, local, api):
    needed = [end.address for end in api]
    for route in local.routes:
        if not (local.tunnel and route.link == local.tunnel.number):
            needed += route.gateways
    if config.role == CONTROL_PLANE:
        needed += () if network in config.access_networks else local.addresses
        for server in local.name_servers:
            longest = max((one.network.prefixlen for one in local.routes if server in one.network), default=0)
            needed += [server] * (longest < network.prefixlen)
    return not any(address in network for address in needed)


def test_the_routes_are_what_a_plain_recomputation_gives():
    refusals = 0
    for seed in range(1000):
        config, local = any_world(rng := random.Random(seed))
        api = [Destination(address, 443) for address in some(rng, ADDRESSES, 1)]
        asked = (
            set() if config.no_routes or config.role == GATEWAY else {*config.access_networks, *config.routes}
        )
        harmless = {network for network in asked if is_harmless(network, config, local, api)}
        usable = {network for network in asked if network.version == 4 or not local.ipv6_is_off}
        links = [None, TUNNEL.number] if local.tunnel == TUNNEL else [None]

        decision = routing(config, local, api, ())
        found = {(route.network, route.link) for route in decision.routes}
        assert found == {(network, link) for network in harmless & usable for link in links}, seed
        assert (decision.conflicts.keys(), decision.unusable.keys()) == (asked - harmless, asked - usable), (
            seed
        )
        refusals += bool(decision.refusals)
    assert 200 < refusals < 800


def test_an_address_keeps_its_route_until_its_last_port_goes():
    config, local = Config(access_networks=(ACCESS,)), LocalNetwork(TUNNEL)
    first, second = map(parse_destination, ("10.1.1.1:10250", "10.1.1.1:9100"))
    unrouted = Unrouted(config, {first: ACCESS[1], second: ACCESS[1]}, local, routing(config, local, (), ()))
    unrouted.apply({first: Change(ACCESS[1], None)})
    assert set(unrouted.addresses) == {first.address}
    unrouted.apply({second: Change(ACCESS[1], None)})
    assert not unrouted.addresses


def test_after_every_change_the_unrouted_addresses_are_those_that_no_route_covers():
    keys, found = [Destination(address, port) for address in ADDRESSES for port in (1, 2)], 0
    for seed in range(200):
        config, local = any_world(rng := random.Random(seed))
        decision = routing(config, local, (), ())
        covering = [route.network for route in (*local.routes, *decision.routes)]
        families = config.families if config.role == CONTROL_PLANE and not config.no_routes else ()
        translations = dict.fromkeys(some(rng, keys, 6), ACCESS[1])
        unrouted = Unrouted(config, translations, local, decision)
        for _ in range(10):
            before, changes = set(unrouted.addresses), {}
            for key in some(rng, keys, 3):
                old = translations.pop(key, None)
                if new := rng.choice([one for one in (None, ACCESS[1], ACCESS[2]) if one != old]):
                    translations[key] = new
                changes[key] = Change(old, new)
            has_changed = unrouted.apply(changes)
            dialled = {key.address for key in translations if key.address.version in families}
            expected = {address for address in dialled if not any(address in net for net in covering)}
            assert set(unrouted.addresses) == expected, seed
            assert has_changed or expected == before, seed
            found += bool(expected)
    assert found > 500
