"""`run` in every role on the kernel's WireGuard. Only `make test-kernel` collects this, under QEMU.

Emulation is slow, so the tests share one world, and take it apart as they go.
"""

import errno
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from tests.integration.streams import connects, is_reset
from tests.lab import KUBELET_PORT, LAYOUTS, Lab, consistently, eventually
from tests.lab.callers import Callers
from tests.lab.gateways import Gateways
from tests.lab.mesh import INTERFACE, PATIENCE, made_up_key
from tests.lab.qemu import OuterApi

FAILOVERS = "kubeletdnat_gateway_failovers_total"
LONGEST_START = 300
EACH_LAYOUT = pytest.mark.parametrize("number", range(2), ids=LAYOUTS)


@pytest.fixture(scope="module")
def shared_lab():
    """Apart from the world, so that its logs are still there if the world fails to start."""
    with Lab() as lab:
        yield lab


@pytest.fixture(scope="module")
def world(shared_lab):
    """Two replicas, two gateways, and a node with an agent beside one without. Each pair has both layouts."""
    world = Gateways.of(shared_lab, OuterApi(shared_lab), (4, 6), replicas=2, remote=False)
    world.common_flags = ["--drain-timeout", "5m"]
    for backend, *ends in zip(LAYOUTS, world.replicas, world.gateways, strict=True):
        for machine in ends:
            machine.extra_flags += ["--backend", backend]
    world.add_worker("meshed")
    for machine in members(world):
        machine.host.shim("wg", "").unlink()  # the lab's wrapper costs a shell for each call
    start(*members(world))
    eventually(world.unreached, LONGEST_START, equals=[])
    world.wait_connected()
    return world


def start(*machines):
    """It asks once a second, since asking more often would take much of the emulator."""
    for agent in [machine.start() for machine in machines]:
        agent.process.wait_until(lambda one=agent: one.ready() or time.sleep(1), LONGEST_START)


def members(world):
    return [*world.gateways, world.workers[1], *world.replicas]


@contextmanager
def streams(world, replica):
    """One on each path: those that a gateway carries, and those that the node's agent does."""
    meshed = world.workers[1]
    with ExitStack() as stack:
        carried, direct = [], []
        for host, address, _ in world.paths(replica):
            is_direct = address in meshed.addresses + meshed.pod_addresses
            (direct if is_direct else carried).append(stack.enter_context(host.stream(address, timeout=10)))
        yield carried, direct


def test_every_role_takes_the_kernels_link(world):
    for machine in members(world):
        details = machine.host.run("ip", "-json", "-details", "link", "show", INTERFACE).stdout
        assert '"info_kind":"wireguard"' in details
        assert not machine.helpers()
    assert "on the kernel's WireGuard" in world.replicas[0].command("doctor", check=False)


def test_each_replica_is_found_behind_the_balancer_and_reaches_everything(world):
    plain, meshed = world.workers
    for caller in (*world.gateways, meshed):
        flows = {caller.peers()[replica.key].endpoint for replica in world.replicas}
        assert [flow.partition(":")[0] for flow in flows] == [world.balancer.address] * 2
    assert world.unreached() == []
    for replica in world.replicas:
        for worker, sources in (
            (plain, world.in_use_by(replica).addresses),
            (meshed, replica.tunnel_addresses()),
        ):
            assert [replica.host.call(address, timeout=10).source for address in worker.addresses] == sources
            with replica.host.stream(worker.pod_address, timeout=10) as stream:
                assert stream.echoes(200_000, timeout=30)


def test_the_kernel_fails_a_connect_to_a_peer_with_no_endpoint(lab):
    """Which the next test shows that the product avoids."""
    host = lab.host("bare")
    host.ip("link add wg0 type wireguard\nlink set wg0 up\naddress add 192.0.2.1/24 dev wg0")
    host.run("wg", "set", "wg0", "peer", made_up_key("peer"), "allowed-ips", "192.0.2.2/32")
    with pytest.raises(OSError, check=lambda error: error.errno == errno.EHOSTUNREACH):
        host.dial("192.0.2.2", KUBELET_PORT)


def test_a_connect_that_begins_before_the_replica_is_found_succeeds(world):
    early, late = world.replicas
    assert late.agent.stop(60) == 0
    late.command("cleanup")
    world.balancer.serve([early.address])
    late.start().process.wait_until(
        lambda: late.agent.logs(msg="chose a gateway") or time.sleep(1), LONGEST_START
    )
    eventually(lambda: len(late.peers()), PATIENCE, equals=3)
    assert {late.peers()[gateway.key].endpoint for gateway in world.gateways} == {"127.0.0.1:9"}

    paths = world.paths(late)
    with ThreadPoolExecutor(len(paths)) as threads:
        calls = [threads.submit(host.ask, address, timeout=2 * PATIENCE) for host, address, _ in paths]
        time.sleep(4)  # beyond two retransmits
        ended = [address for (_, address, _), call in zip(paths, calls, strict=True) if call.done()]
        world.balancer.serve([early.address, late.address])
    assert ended == []
    assert [call.result() for call in calls] == [name for *_, name in paths]
    world.wait_connected()


def test_no_stream_notices_a_gateways_controller_being_killed_and_restarted(world):
    replica = world.replicas[0]
    gateway = world.in_use_by(replica)
    paths = [(host, address, KUBELET_PORT) for host, address, _ in world.paths(replica)[:2]]
    with streams(world, replica) as (carried, _), Callers(paths, timeout=10) as callers:
        gateway.agent.kill()
        start(gateway)
        assert callers.losses() == []
        assert all(stream.echoes() for stream in carried)
    assert world.in_use_by(replica) is gateway


def on_lanes(world, replica):
    """A stream to the node and to its Service, in both families."""
    plain = world.workers[0]
    return [replica.host.stream(each, timeout=10) for each in plain.addresses + world.services(plain)]


def test_the_search_finds_lost_flows_behind_a_round_robin_balancer_and_streams_go_on(world):
    opened = [each for replica in world.replicas for each in on_lanes(world, replica)]
    world.balancer.serve((each.address for each in world.replicas), in_turn=True)
    world.forget_flows()
    assert all(stream.echoes(timeout=PATIENCE) for stream in opened)
    world.wait_connected()
    for stream in opened:
        stream.close()


@EACH_LAYOUT
def test_streams_on_a_lane_outlive_a_blink_and_are_reset_once_their_gateway_is_gone(world, number):
    replica, opened = world.replicas[number], []
    for _ in range(2):  # one on each lane
        lost, before = world.in_use_by(replica), replica.agent.metrics()[FAILOVERS]
        survivor, opened = world.standby_of(replica), opened + on_lanes(world, replica)
        lost.set_cable("down")
        eventually(lambda: world.carrier(replica), PATIENCE, equals=survivor)
        lost.set_cable("up")
        assert all(stream.echoes(timeout=PATIENCE) for stream in opened)
        world.wait_connected()
        assert replica.agent.metrics()[FAILOVERS] > before
    for stream in opened:
        stream.close()

    lost = world.in_use_by(replica)
    with streams(world, replica) as (carried, direct):
        lost.set_cable("down")
        assert all(is_reset(stream, PATIENCE) for stream in carried)
        assert all(stream.echoes() for stream in direct)
    eventually(world.unreached, PATIENCE, equals=[])
    lost.set_cable("up")
    world.wait_connected()


def test_a_gateway_that_loses_the_nodes_is_left(world):
    replica = world.replicas[0]
    old, new = world.in_use_by(replica), world.standby_of(replica)
    old.filter("forward", "drop")
    eventually(lambda: world.carrier(replica), PATIENCE, equals=new)
    old.host.nft("delete table ip lab\n")
    world.wait_connected()


@EACH_LAYOUT
def test_a_gateway_drains_on_sigterm_and_no_connect_fails(world, number):
    old, heir, plain = world.gateways[number], world.gateways[1 - number], world.workers[0]
    heir.set_cable("down")
    eventually(lambda: {world.in_use_by(each) for each in world.replicas}, PATIENCE, equals={old})
    heir.set_cable("up")
    world.wait_connected()
    replica, opened = (
        world.replicas[number],
        [each for one in world.replicas for each in on_lanes(world, one)],
    )
    with connects(replica, plain.address) as errors:
        old.agent.process.signal(signal.SIGTERM)
        eventually(lambda: {world.in_use_by(each) for each in world.replicas}, PATIENCE, equals={heir})
        consistently(lambda: all(stream.echoes() for stream in opened), 8)
        for stream in opened:
            stream.close()
        assert old.agent.process.wait(PATIENCE) == 0
    assert (errors, world.gateway_leases().keys()) == ([], {heir.key})
    assert world.unreached() == []
    start(old)
    world.wait_connected()


def test_nobody_logged_an_error_and_cleanup_leaves_nothing_in_any_role(world):
    for machine in members(world):
        machine.agent.kill()
    errors = {record["msg"] for machine in members(world) for record in machine.agent.logs(level="error")}
    assert errors <= {"no gateway reaches us"}  # which was true of the late replica
    for machine in (world.gateways[0], world.workers[1], world.replicas[0]):
        assert f"interface {INTERFACE}" in machine.command("cleanup")
        assert INTERFACE not in machine.host.ip("link show")
        assert (machine.host.netfilter(), machine.host.ip("route show proto 107")) == ({}, "")
