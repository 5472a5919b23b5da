"""Control planes in the mesh: their Leases, their deaths, and outages that must not look like one."""

import json
import re
from ipaddress import ip_address, ip_network

from tests.lab import consistently, eventually
from tests.lab.mesh import INTERFACE, KEY, LEASES, PATIENCE, Mesh, made_up_key

TTL = 6
BRIEF = ("--member-ttl", f"{TTL}s")


def test_the_lease_is_a_stored_format(lab, api):
    replica = Mesh(lab, api, families=(4, 6)).add_replica("replica")
    key_file = replica.host.directory / "key"
    key_file.write_text("dwdtCnMYpX08FsFyUbJmRd9ML4frwJkqsXf7pR25LCo=\n")  # Alice's, from RFC 7748
    replica.command("reconcile", "--key-file", key_file)

    (lease,) = replica.mesh.leases().values()
    assert lease["metadata"]["name"] == "kubeletdnat-198-19-165-133"
    assert lease["metadata"]["labels"] == {"kubeletdnat.io/member": "true"}
    assert lease["metadata"]["annotations"].pop("kubeletdnat.io/settings")
    assert lease["metadata"]["annotations"] == {
        "kubeletdnat.io/public-key": "hSDwCYkwp1R0i33ctD73Wg2/Og0mOBr066SpjqqbTmo=",
        "kubeletdnat.io/endpoint": "198.51.100.11:7838",
        "kubeletdnat.io/listen-port": "7838",
        "kubeletdnat.io/addresses": "198.19.165.133,fd6b:646e:6174::a585",
    }
    assert (lease["spec"]["holderIdentity"], lease["spec"]["leaseDurationSeconds"]) == ("replica", 300)
    assert replica.tunnel_addresses() == ["198.19.165.133", "fd6b:646e:6174::a585"]


def test_a_dead_replica_expires_and_its_lease_goes(mesh, api):
    lives, dies, worker = mesh.add_replica("lives"), mesh.add_replica("dies"), mesh.add_worker("worker")
    mesh.start(*BRIEF)
    assert set(mesh.leases()) == set(worker.peers()) == {lives.key, dies.key}
    assert ip_address(*lives.tunnel_addresses()) in ip_network("198.19.0.0/16")
    stream = lives.host.stream(worker.address, timeout=10)

    dies.agent.kill()
    dies.set_cable("down")
    eventually(lambda: (set(mesh.leases()), set(worker.peers())), PATIENCE, equals=({lives.key},) * 2)
    assert stream.echoes(timeout=30)
    dies.set_cable("up")
    assert dies.host.ask(worker.address) is None

    # A live replica takes its Lease again, and so does one that returns.
    name = mesh.leases()[lives.key]["metadata"]["name"]
    api.request("DELETE", f"{LEASES}/{name}")
    dies.start(*BRIEF).wait_ready()
    eventually(lambda: set(mesh.leases()), PATIENCE, equals={lives.key, dies.key})
    mesh.wait_connected()


def test_an_outage_of_twice_the_time_to_live_drops_no_peer(lab, private_api):
    mesh = Mesh(lab, private_api)
    replicas = [mesh.add_replica("replica-a"), mesh.add_replica("replica-b")]
    worker = mesh.add_worker("worker")
    mesh.start(*BRIEF)

    def state():
        leases = {key: lease["metadata"]["uid"] for key, lease in mesh.leases().items()}
        return leases, [(one.allowed(), one.wg_writes()) for one in [*replicas, worker]]

    for machine in (*replicas, worker):
        machine.record_wg()
    before = state()
    private_api.stop()
    consistently(lambda: not mesh.unreached(), 2 * TTL)
    assert all(one.agent.ready() for one in [*replicas, worker])
    assert all(replica.agent.logs(msg="cannot announce ourselves; trying again") for replica in replicas)

    private_api.start()
    stale = [lease["spec"] for lease in mesh.leases().values()]
    eventually(lambda: not any(lease["spec"] in stale for lease in mesh.leases().values()), PATIENCE)
    consistently(lambda: not mesh.unreached(), TTL / 2)
    assert state() == before


def test_a_watch_that_goes_silent_expires_nobody_and_a_fresh_list_reaches_the_plan(mesh, api):
    replica, worker = mesh.add_replica("replica"), mesh.add_worker("worker")
    mesh.start(*BRIEF, "--watch-timeout", "10m")
    worker.record_wg()

    # The worker's open connections hear nothing more, but it can make new ones.
    sockets = worker.host.run("ss", "-Htn", "state", "established", "dst", api.address).stdout
    ports = ", ".join(re.findall(r":(\d+) +\S+:6443", sockets))
    worker.filter("input", f"tcp dport {{ {ports} }} drop")
    unheard = mesh.add_replica("unheard")
    unheard.command("reconcile")

    eventually(lambda: set(worker.peers()), TTL, equals={replica.key, unheard.key})
    assert not [call for call in worker.wg_writes() if "remove" in call]
    assert mesh.unreached(unheard) == []


def test_replicas_that_share_a_key_are_told_so(mesh):
    replicas = [mesh.add_replica("replica-a"), mesh.add_replica("replica-b")]
    for replica in replicas:
        replica.start("--key-file", mesh.lab.directory / "shared.key", "--member-ttl", "1s")
    for replica in replicas:
        replica.agent.process.wait_for_output("replicas must not share a --key-file")
    assert len(mesh.leases()) == 1


def test_a_full_member_network_is_an_error(mesh):
    small = ("--member-network", "172.31.0.0/30")
    *joined, third = (mesh.add_replica(f"replica-{number}") for number in range(3))
    for replica in joined:
        replica.command("reconcile", *small)
    assert sorted(one for replica in joined for one in replica.tunnel_addresses()) == [
        "172.31.0.1",
        "172.31.0.2",
    ]
    refusal = third.host.kubeletdnat("reconcile", *third.flags, *small, check=False)
    assert refusal.returncode == 1
    assert "no address is free in --member-network 172.31.0.0/30" in refusal.stderr


def test_the_commands_that_run_once_work_in_both_roles(lab, api):
    mesh = Mesh(lab, api, families=(6,))
    replica, worker = mesh.add_replica("replica"), mesh.add_worker("worker")
    replica.extra_flags += ["--backend", "iptables-nft"]

    assert "~ create clusternet" in worker.command("plan")
    assert (worker.key_file.exists(), worker.annotations(), worker.host.netfilter()) == (False, {}, {})
    worker.command("reconcile")
    replica.command("reconcile")
    (tunnel_address,) = replica.tunnel_addresses()

    (change,) = json.loads(worker.command("plan", "-o", "json"))["other"]
    assert (change["kind"], change["action"]) == ("peers", "add")
    assert change["detail"].endswith(f": {tunnel_address}/128")
    worker.command("reconcile")
    mesh.wait_connected()
    assert worker.host.ask(tunnel_address) is None

    assert "No changes" in replica.command("plan", "--exit-code")
    rendered = json.loads(replica.command("render", "--format", "json"))
    assert rendered["peers"] == [
        {
            "name": "worker",
            "allowedIPs": ["fd00:244:0:12::/64", "fd00:254::12/128"],
            "endpoint": "[2001:db8::12]:7838",
        }
    ]
    assert replica.allowed() == {worker.annotations()[KEY]: set(rendered["peers"][0]["allowedIPs"])}

    # It is our filter that kept the node out.
    replica.host.run("ip6tables-nft", "-t", "mangle", "-F")
    assert worker.host.ask(tunnel_address, timeout=10) == "replica"

    for machine in (replica, worker):
        machine.host.kubeletdnat("cleanup")
        assert INTERFACE not in machine.host.ip("link show")
        assert machine.host.run("ip", "-6", "route", "show", "proto", "107").stdout == ""
        assert machine.host.netfilter() == {}
        eventually(machine.helpers, equals=[])
    assert worker.key_file.exists()


def test_no_node_is_let_in_before_the_filter_is_in_place(mesh, api):
    api.add_node("worker", "198.51.100.50", annotations={KEY: made_up_key("worker")})
    replica = mesh.add_replica("replica")
    replica.extra_flags += ["--backend", "iptables-legacy"]
    broken = replica.host.shim("iptables-legacy-restore", "echo out of memory >&2; exit 1")
    refusal = replica.host.kubeletdnat("reconcile", *replica.flags, check=False)
    assert "out of memory" in refusal.stderr
    assert replica.peers() == {}

    broken.unlink()
    replica.command("reconcile")
    assert set(replica.peers()) == {made_up_key("worker")}
