"""What version 1 of the stored formats holds opens whole.

The dumps in tests/fixtures/format-1 come from one run of commit ab3a5ea in the lab, and are never edited.
For a tunnel it ran `reconcile` at both ends, with the dump's flags and the Nodes of `clashing_fleet`.
For the mesh it ran the two members of `first_mesh` until they were connected. The rules are what `nft list`
and `iptables-save` then printed, and the routes are those of `ip route` with our protocol number.
The keys were made in that run, and guard nothing.
"""

from datetime import UTC, datetime
from pathlib import Path

import pytest
import yaml

from tests.integration.files import from_file
from tests.integration.test_release_takeover import NO_RETRY, clashing_fleet, kernel, planned_translations
from tests.lab import BACKENDS, KUBELET_PORT, eventually, node
from tests.lab.callers import Callers
from tests.lab.mesh import INTERFACE, KEY_FILE, LEASES, Mesh


def dump(name):
    return yaml.safe_load((Path(__file__).parents[1] / f"fixtures/format-1/{name}.yaml").read_text())


def load(host, state):
    for tool, text in state["rules"].items():
        host.run(*(["nft", "-f", "-"] if tool == "nft" else [f"{tool}-restore"]), input=text)
    # Those into a WireGuard interface have gone with it.
    routes = (route for family in state["routes"].values() for route in family)
    host.ip("\n".join(f"route add {route}" for route in routes if f" dev {INTERFACE} " not in route))


@pytest.mark.parametrize("layout", [*BACKENDS, "one-chain"])
def test_a_tunnels_rules_and_routes_are_taken_over_and_each_node_keeps_its_address(topology, layout):
    pod, fleet, stored = topology.control_plane, clashing_fleet(), dump(layout)
    for name, addresses in fleet.items():
        topology.serve(name, *addresses)
    nodes = [node(name, addresses) for name, addresses in fleet.items()]
    flags = {}
    for host, role in ((pod, "control-plane"), (topology.gateway, "gateway")):
        load(host, stored[role])
        flags[host] = [*from_file(host, *nodes), *stored["flags"].split(), "--role", role]
    topology.gateway.forward()
    _, routes = kernel(pod)

    paths = [(pod, address, KUBELET_PORT) for addresses in fleet.values() for address in addresses]
    with Callers(paths, NO_RETRY) as callers:
        for host in flags:
            assert planned_translations(host, flags[host]) == []
            host.kubeletdnat("reconcile", *flags[host])
        assert callers.losses() == []
    assert {name: {pod.ask(address) for address in fleet[name]} for name in fleet} == {n: {n} for n in fleet}
    assert routes
    assert kernel(pod)[1] == routes


def first_mesh(lab, api):
    mesh = Mesh(lab, api, families=(4, 6))
    worker, replica = mesh.add_worker("node"), mesh.add_replica("replica")
    replica.extra_flags += ["--key-file", KEY_FILE]
    return mesh, worker, replica


def test_a_meshs_annotations_and_leases_are_read_and_its_members_come_back_as_themselves(lab, api):
    (mesh, worker, replica), stored = first_mesh(lab, api), dump("mesh")
    for machine in (worker, replica):
        state, key_file = stored[machine.role], machine.host.file(KEY_FILE)
        load(machine.host, state)
        key_file.parent.mkdir()
        key_file.write_text(state["keyFile"])
        key_file.chmod(int(state["mode"], 8))
    api.patch_node(worker.name, {"metadata": {"annotations": stored["annotations"]}})
    stored["lease"]["spec"]["renewTime"] = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    lease = api.request("POST", LEASES, stored["lease"])["metadata"]

    # Neither of them runs yet, so a newcomer has only what they stored.
    newcomer = mesh.add_worker("newcomer")
    newcomer.start().wait_ready()
    eventually(lambda: len(newcomer.peers()), equals=2)
    for machine in (worker, replica):
        state = stored[machine.role]
        peer = newcomer.peers()[state["publicKey"]]
        assert peer.endpoint == f"{machine.address}:7838"
        assert set(state["addresses"]) <= {network.partition("/")[0] for network in peer.allowed}

    for agent in [machine.start() for machine in (worker, replica)]:
        agent.wait_ready()
    mesh.wait_connected()
    for machine in (worker, replica):
        state = stored[machine.role]
        assert (machine.key, machine.tunnel_addresses()) == (state["publicKey"], state["addresses"])
        assert machine.host.file(KEY_FILE).read_text() == state["keyFile"]
    assert worker.annotations() == stored["annotations"]
    renewed = mesh.leases()[replica.key]["metadata"]
    assert renewed["uid"] == lease["uid"]
    assert renewed["annotations"].items() >= lease["annotations"].items()
