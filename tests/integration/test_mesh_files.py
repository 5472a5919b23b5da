"""A mesh that `reconcile` makes from a file of Nodes. tests/lab/qemu.py runs it on Debian's kernel."""

import json
import os

from tests.lab import BACKENDS, access_address, eventually, node
from tests.lab.capture import Capture
from tests.lab.mesh import INTERFACE, KEY, PATIENCE, Mesh, made_up_key

# A point of low order, with which no handshake can succeed. It must hold up no other peer.
USELESS_KEY = "AQ" + "A" * 41 + "="


def test_one_round_on_each_backend_joins_pods_and_a_second_writes_nothing(lab):
    mesh = Mesh(lab, families=(4, 6))
    nodes, keys = lab.directory / "nodes.json", {}

    def publish(*workers):
        odd = node("odd", "198.51.100.50", annotations={KEY: USELESS_KEY})
        nodes.write_text(json.dumps([odd, *(one.node(annotations={KEY: keys[one]}) for one in workers)]))

    for backend in BACKENDS:
        worker = mesh.add_worker(backend)
        worker.extra_flags += ["--nodes", nodes, "--backend", backend]
        private = made_up_key(backend)  # not clamped, as `wg genkey` would
        worker.key_file.parent.mkdir()
        worker.key_file.write_text(private + "\n")
        keys[worker] = worker.wg("pubkey", input=private)
    first, second, third = mesh.workers
    publish(first, second, third)

    for worker in mesh.workers:
        assert "updated link, routes, rules, peers, forwarding" in worker.command("reconcile")
        assert set(worker.host.netfilter()) == {worker.name}
        assert worker.wg("show", INTERFACE, "private-key") != worker.key_file.read_text().strip()
        if os.environ.get("LAB_KERNEL_WIREGUARD"):
            assert "wireguard" in worker.host.run("ip", "-details", "link", "show", INTERFACE).stdout
            assert not worker.helpers()
    mesh.wait_connected()

    with Capture(mesh.internet.switch.host) as underlay:
        for caller, called in ((first, second), (second, third), (third, first)):
            for source, to in zip(caller.pod_addresses, called.pod_addresses, strict=True):
                assert caller.pod.call(to, timeout=10).source == source
                assert caller.host.ask(to, timeout=10) == called.pod.name
            for address in called.addresses:
                assert caller.host.call(access_address(address), timeout=10).address == address
    assert any(packet.is_wireguard for packet in underlay.packets)
    assert underlay.outside_wireguard() == []
    assert first.pod.stream(second.pod_address, timeout=10).echoes(1_000_000, timeout=30)

    for worker in mesh.workers:
        worker.record_wg()
        writes = worker.host.writes(), worker.wg_writes()
        assert "nothing to change" in worker.command("reconcile")
        assert (worker.host.writes(), worker.wg_writes()) == writes

    publish(first, second)
    assert first.command("reconcile").endswith("updated rules, peers\n")
    assert set(first.peers()) == {keys[second], USELESS_KEY}
    assert first.pod.ask(second.pod_address, timeout=10) == second.pod.name

    assert f"interface {INTERFACE}" in first.command("cleanup")
    assert INTERFACE not in first.host.ip("link show")
    eventually(first.helpers, PATIENCE, equals=[])
