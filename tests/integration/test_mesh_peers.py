"""Peers change one by one, and never to a node's harm."""

import json
import socket

from tests.lab import access_address, eventually, node
from tests.lab.capture import Capture
from tests.lab.mesh import ENDPOINT, INTERFACE, KEY, PATIENCE, made_up_key


def prefixes(worker):
    return {*worker.pod_cidrs, f"{access_address(worker.address)}/32"}


def announce(api, name, **notes):
    api.patch_node(name, {"metadata": {"annotations": notes}})


def test_a_roamed_endpoint_reordered_prefixes_and_an_unclamped_key_are_not_drift(mesh):
    public, roamer = mesh.add_worker("public"), mesh.add_worker("roamer", behind=mesh.add_nat())
    public.key_file.parent.mkdir()
    public.key_file.write_text(unclamped := "/" * 42 + "8=")
    mesh.start("--resync-period", "200ms")
    assert public.wg("show", INTERFACE, "private-key") != unclamped
    assert public.peers()[roamer.key].endpoint.startswith(roamer.segment.outside + ":")

    public.agent.stop()
    listed = public.wg("show", INTERFACE, "allowed-ips").split()[1:]
    public.wg("set", INTERFACE, "peer", roamer.key, "allowed-ips", ",".join(reversed(listed)))
    assert public.wg("show", INTERFACE, "allowed-ips").split()[1:] != listed
    public.record_wg()
    before, calls = (public.wg_writes(), public.host.writes()), len(public.wg_calls())
    public.start("--resync-period", "200ms")

    # UDP, which nothing would send again. A resync runs `wg` twice.
    sender, receiver = (pod.socket(socket.AF_INET, socket.SOCK_DGRAM) for pod in (public.pod, roamer.pod))
    with sender, receiver:
        receiver.bind(("", 9))
        receiver.settimeout(30)

        def is_resynced_ten_times():
            sender.sendto(b"ping", (roamer.pod_address, 9))
            assert receiver.recv(16) == b"ping"
            return len(public.wg_calls()) >= calls + 25

        eventually(is_resynced_ten_times, PATIENCE)
    assert (public.wg_writes(), public.host.writes()) == before

    # This is drift.
    public.wg("set", INTERFACE, "peer", roamer.key, "allowed-ips", "", "peer", made_up_key("stranger"))
    eventually(public.allowed, PATIENCE, equals={roamer.key: prefixes(roamer)})
    assert public.pod.ask(roamer.pod_address, timeout=10) == "roamer-pod"
    eventually(lambda: public.agent.metrics()["kubeletdnat_drift_repairs_total"])


def test_a_node_is_deleted_and_another_rekeyed_while_we_are_down(mesh, api):
    ours, rekeyed = mesh.add_worker("ours"), mesh.add_worker("rekeyed")
    api.add_node("deleted", "198.51.100.50", pod_cidrs="10.244.50.0/24", annotations={KEY: made_up_key(50)})
    mesh.start()
    old_key = rekeyed.key
    assert set(ours.peers()) == {old_key, made_up_key(50)}

    ours.agent.stop()
    api.delete_node("deleted")
    rekeyed.agent.stop()
    rekeyed.key_file.write_text(made_up_key("new"))
    rekeyed.start().wait_ready()
    eventually(lambda: rekeyed.annotations()[KEY] == rekeyed.key != old_key, PATIENCE)

    ours.start().wait_ready()
    assert ours.allowed() == {rekeyed.key: prefixes(rekeyed)}
    mesh.wait_connected()


def test_a_node_that_claims_anothers_prefix_address_or_key_takes_none_of_its_traffic(mesh, api):
    replica, honest = mesh.add_replica("replica"), mesh.add_worker("honest")
    mesh.start()
    thief = mesh.add_worker("thief", register=False)
    thief.register(pod_cidrs="10.244.12.0/25")  # inside the honest node's, so WireGuard would prefer it
    thief.start().wait_ready()
    eventually(lambda: replica.host.ask(thief.address), PATIENCE, equals="thief")
    thief.agent.stop()
    stream, keys = replica.host.stream(honest.pod_address, timeout=10), (honest.key, replica.key)

    def is_refused(reason, detail):
        eventually(lambda: detail in str(replica.agent.logs(node="thief", reason=reason)), PATIENCE)

    def honest_is_unharmed():
        assert replica.peers()[honest.key][:2] == (f"{honest.address}:7838", prefixes(honest))
        assert mesh.unreached(thief) == []
        assert stream.echoes(timeout=30)

    with Capture(thief.host) as overheard:
        is_refused("prefix-taken", "10.244.12.0/25 overlaps a prefix of honest")
        honest_is_unharmed()

        api.set_addresses("thief", internal=honest.address)
        eventually(lambda: replica.allowed()[thief.key], PATIENCE, equals=set())
        honest_is_unharmed()

        for key, holder in zip(keys, ("honest", "lease/"), strict=True):
            announce(api, "thief", **{KEY: key, ENDPOINT: f"{thief.address}:7838"})
            eventually(
                lambda name=holder: name in replica.command("status").partition("key-taken")[2], PATIENCE
            )
            honest_is_unharmed()
    theirs = {honest.pod_address, honest.address, access_address(honest.address)}
    assert not theirs & {packet.destination for packet in overheard.packets if not packet.is_wireguard}


def test_an_older_node_that_claims_a_key_cuts_its_owner_off_but_gets_none_of_its_traffic(mesh, api):
    elder, younger = mesh.add_worker("elder"), mesh.add_worker("younger")
    replica = mesh.add_replica("replica")
    mesh.start()
    elder.agent.stop()

    announce(api, "elder", **{KEY: younger.key})
    eventually(replica.allowed, PATIENCE, equals={younger.key: prefixes(elder)})
    assert (replica.host.ask(younger.address), replica.host.ask(younger.pod_address)) == (None, None)
    assert "elder" in replica.agent.logs(node="younger", reason="key-taken")[0]["detail"]

    api.delete_node("elder")
    eventually(lambda: mesh.unreached(elder), PATIENCE, equals=[])


def test_a_route_that_would_cover_a_tunnel_endpoint_is_refused(mesh, api):
    replica, worker = mesh.add_replica("replica"), mesh.add_worker("worker")
    replica.start(
        "--route", "203.0.113.0/24", "--route", "10.96.0.0/24", "--resync-period", "1h"
    ).wait_ready()
    worker.start().wait_ready()
    mesh.wait_connected()
    assert "203.0.113.0/24" in replica.host.ip(f"route show dev {INTERFACE}")

    api.add_node("far", "10.9.9.9", "203.0.113.7", annotations={KEY: made_up_key("far")})
    (refusal,) = eventually(lambda: replica.agent.logs(msg="route refused"), 30)
    assert refusal["conflict"] == "a route to 203.0.113.0/24 would capture the endpoint of far at 203.0.113.7"
    eventually(lambda: "203.0.113.0/24" not in replica.host.ip("route show"))
    assert "10.96.0.0/24" in replica.host.ip(f"route show dev {INTERFACE}")

    # The mesh's own routes do not give way, or one node could cut off all the others.
    announce(api, "far", **{ENDPOINT: "10.244.0.9:7838"})
    (refusal,) = eventually(lambda: replica.agent.logs(node="far", reason="bad-endpoint"), 30)
    assert "10.244.0.9:7838 lies in 10.244.0.0/16" in refusal["detail"]
    assert mesh.unreached() == []


def test_nodes_behind_different_nats_cannot_connect_and_doctor_says_why(mesh):
    replica = mesh.add_replica("replica")
    one, other = (mesh.add_worker(name, behind=mesh.add_nat()) for name in ("one", "other"))
    for agent in [machine.start() for machine in (replica, one, other)]:
        agent.wait_ready()
    eventually(lambda: mesh.unreached(one) + mesh.unreached(other), PATIENCE, equals=[])
    assert one.pod.ask(other.pod_address) is other.pod.ask(one.pod_address) is None

    report = json.loads(one.command("doctor", "other", "-o", "json", check=False))
    (step,) = (step for step in report["steps"] if step["step"] == report["broken"] == "peer")
    assert step["detail"].startswith("no handshake with other ever")
    assert "behind NAT" in step["remedy"]


def test_with_a_thousand_peers_one_nodes_change_touches_one_peer(mesh, api):
    def absent(number):
        high, low = divmod(number, 250)
        cidr = f"10.244.{100 + number // 16}.{number % 16 * 16}/28"
        return node(
            f"n{number}", f"10.9.{high}.{low + 1}", pod_cidrs=cidr, annotations={KEY: made_up_key(number)}
        )

    api.add_nodes(map(absent, range(999)))
    replica, worker = mesh.add_replica("replica"), mesh.add_worker("worker")
    replica.start().wait_ready()
    worker.start().wait_ready()
    mesh.wait_connected()
    before = {key: peer[:2] for key, peer in replica.peers().items()}
    assert len(before) == 1000
    stream = replica.host.stream(worker.pod_address, timeout=10)
    replica.record_wg()

    def writes_after(change, is_done):
        start = len(replica.wg_writes())
        change()
        eventually(lambda: is_done(replica.peers()), PATIENCE)
        return replica.wg_writes()[start:]

    moved, gone, new = made_up_key(500), made_up_key(501), made_up_key(999)
    add = f"addconf {INTERFACE} /dev/stdin"
    assert writes_after(
        lambda: api.set_addresses("n500", "10.9.200.1"), lambda peers: peers[moved][:2] != before[moved]
    ) == [add, f"PublicKey={moved}"]
    assert writes_after(lambda: api.delete_node("n501"), lambda peers: gone not in peers) == [
        f"set {INTERFACE} peer {gone} remove"
    ]
    assert writes_after(lambda: api.add_nodes([absent(999)]), lambda peers: new in peers) == [
        add,
        f"PublicKey={new}",
    ]

    after = {key: peer[:2] for key, peer in replica.peers().items()}
    assert {key for key in before | after if before.get(key) != after.get(key)} == {moved, gone, new}
    assert stream.echoes(timeout=30)
