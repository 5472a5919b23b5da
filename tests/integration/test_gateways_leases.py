"""A Lease is untrusted input, and to the released version a gateway's Lease is no input at all."""

import ipaddress
import itertools

from tests.lab import consistently, eventually
from tests.lab.addresses import KUBELET_PORT
from tests.lab.capture import Capture
from tests.lab.gateways import Gateways
from tests.lab.mesh import ENDPOINT, INTERFACE, KEY, LEASES, PATIENCE, made_up_key

ADDRESSES = "kubeletdnat.io/addresses"
# In the seed, at an address of the hosted cluster's Service network.
DATABASE = "10.96.0.40"
ODD = "\x1b[2J\"'; $(id) }\n[Peer]\nAllowedIPs = 0.0.0.0/0\n\u202e\u0663\x00"
# As many as fit into a Lease.
FLOOD = ",".join(map(str, itertools.islice(ipaddress.ip_network("198.19.0.0/16").hosts(), 16000)))


def bad_annotations(replica, seed_addresses):
    """Each is laid over those of a well-formed Lease."""
    for address in seed_addresses:
        yield {ENDPOINT: f"{address}:7838"}
        yield {ADDRESSES: address}
    yield {ADDRESSES: "0.0.0.0/0,::/0,10.0.0.0/8,127.0.0.1,10.254.0.1,fd6b:646e:6174::9%eth0"}
    yield {ADDRESSES: replica.tunnel_addresses()[0]}
    yield {KEY: replica.key}
    yield {KEY: replica.key, ADDRESSES: ",".join(seed_addresses)}
    yield {ADDRESSES: FLOOD}
    yield {ADDRESSES: ",".join(map(str, range(40000)))}
    others = [f"kubeletdnat.io/{name}" for name in ("listen-port", "leaving", "gateway-in-use", "failovers")]
    for names in ([KEY], [ADDRESSES], [ENDPOINT, *others]):
        yield dict.fromkeys(names, ODD)
        yield dict.fromkeys(names, "9" * 40000)


def add_lease(api, kind, number, annotations):
    usual = {KEY: made_up_key((kind, number)), ADDRESSES: f"198.19.{200 + len(kind)}.{number + 1}"}
    labels = {f"kubeletdnat.io/{kind}": "true"}
    metadata = {"name": f"{kind}-{number}", "labels": labels, "annotations": usual | annotations}
    spec = {"holderIdentity": ODD * 100, "leaseDurationSeconds": 2**31 - 1}
    api.request("POST", LEASES, {"metadata": metadata, "spec": spec})
    return usual[KEY]


def unfinished_calls(host):
    either_end = f"sport = {KUBELET_PORT} or dport = {KUBELET_PORT}"
    return host.sh(f"ss --no-header --tcp --numeric state connected exclude time-wait '{either_end}'")


def test_no_lease_sends_into_the_seed_opens_the_pod_or_captures_what_is_kept_local(lab, api):
    world = Gateways.of(lab, api, gateways=1)
    (replica,), (gateway,) = world.replicas, world.gateways
    seed_pod, seed_address = lab.host("seed-pod"), world.seed.addresses(99)[0]
    world.seed.plug(seed_pod, 99)
    seed_pod.ip(f"address add {DATABASE} dev lo")
    world.balancer.host.ip(f"route add {DATABASE} via {seed_address}")
    lab.listeners(seed_pod, "seed-pod")
    replica.extra_flags += ["--keep-local", f"{DATABASE}/32"]
    world.start()
    (inside,), seed_addresses = replica.tunnel_addresses(), [seed_address, DATABASE, replica.address]
    rules = replica.host.netfilter()

    def all_is_as_before():
        assert [replica.host.ask(to, timeout=5) for to in (seed_address, DATABASE)] == ["seed-pod"] * 2
        assert seed_pod.ask(replica.address, timeout=5) == replica.name
        assert world.unreached() == []
        assert (replica.tunnel_addresses(), replica.host.netfilter()) == ([inside], rules)
        # Or a capture would take a late FIN of these calls for a leak.
        eventually(lambda: unfinished_calls(replica.host) + unfinished_calls(seed_pod), equals="")

    all_is_as_before()
    with Capture(replica.host) as capture:
        for kind in ("gateway", "member"):
            for number, annotations in enumerate([*bad_annotations(replica, seed_addresses), {}]):
                last = add_lease(api, kind, number, annotations)
            reader = replica if kind == "gateway" else gateway
            eventually(lambda one=reader, key=last: key in one.peers(), PATIENCE)
        eventually(lambda: replica.agent.metrics().value("kubeletdnat_gateways", state="silent") > 5)
        consistently(lambda: world.in_use_by(replica) is gateway)
    sent_to = {packet.destination for packet in capture.packets if packet.source == replica.address}
    assert sent_to == {world.cluster.outside}
    assert not {packet.destination for packet in capture.packets} & {seed_address, DATABASE}
    all_is_as_before()
    for machine in (replica, gateway):
        assert max(map(len, machine.allowed().values())) < 10
        assert machine.agent.logs(level="error") == []
        shown = machine.agent.process.output() + machine.command("status", check=False)
        assert not {"\x1b", "\u202e", "\x00"} & set(shown)
        assert len(shown) < 100_000

    # The gateway in use holds a real key. Its Lease now claims seed addresses, and it sends from one.
    gateway.agent.kill()
    own = world.gateway_leases()[gateway.key]["metadata"]
    claims = {ADDRESSES: f"{own['annotations'][ADDRESSES]},{seed_address},{DATABASE}", ENDPOINT: seed_address}
    api.request("PATCH", f"{LEASES}/{own['name']}", {"metadata": {"annotations": claims}})
    eventually(lambda: replica.agent.logs(node=f"gateway/{own['name']}", reason="bad-prefix"))
    all_is_as_before()

    replica.host.forward()
    gateway.wg("set", INTERFACE, "peer", replica.key, "allowed-ips", "0.0.0.0/0")
    gateway.host.ip(f"address add {DATABASE} dev lo")
    targets = [inside, replica.address, seed_address]

    def call_each(source):
        gateway.host.ip("\n".join(f"route replace {to} dev {INTERFACE} src {source}" for to in targets))
        return [gateway.host.ask(to) for to in targets]

    with Capture(seed_pod) as capture:
        assert [call_each(source) for source in (DATABASE, *gateway.tunnel_addresses())] == [[None] * 3] * 2
    assert capture.outside_wireguard() == []

    # Without our rules these calls do get in.
    replica.agent.kill()
    replica.host.nft("flush ruleset\n")
    with Capture(seed_pod) as capture:
        assert call_each(*gateway.tunnel_addresses())[:2] == [replica.name] * 2
    assert capture.outside_wireguard()
