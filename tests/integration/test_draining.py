"""A leaving gateway carries its streams to their end, and a rollout fails no call."""

import signal
import time

from tests.integration.streams import connects, is_reset
from tests.lab import consistently, eventually
from tests.lab.busy_webhook import BusyWebhook
from tests.lab.gateways import Gateways
from tests.lab.mesh import PATIENCE

FAILOVERS = "kubeletdnat_gateway_failovers_total"
PATIENT = "--drain-timeout", "5m"


def test_a_rolling_update_moves_once_fails_no_connect_and_waits_for_the_streams(lab, api, streams):
    world = Gateways.of(lab, api)
    world.start(*PATIENT)
    (replica,), (worker,) = world.replicas, world.workers
    old, standby, opened = world.in_use_by(replica), world.standby_of(replica), streams(world, replica)
    choices = len(replica.agent.logs(msg="chose a gateway"))
    with connects(replica, world.services(worker)[0]) as errors:
        time.sleep(1)  # or the heir may be no newer, since a Lease's age has whole seconds
        (heir := world.add_gateway()).start(*PATIENT).wait_ready()
        eventually(
            lambda: (
                "245.96.0.0/12" in replica.allowed()[heir.key]
                or "250.96.0.0/12" in replica.allowed()[heir.key]
            )
        )
        old.agent.process.signal(signal.SIGTERM)
        eventually(lambda: world.carrier(replica), equals=heir)
        world.replace(standby, *PATIENT)

        # Its loop goes on: it repairs its rules, and finds the replica again.
        old.host.nft("delete table inet kubeletdnat\n")
        eventually(lambda: old.agent.metrics()["kubeletdnat_drift_repairs_total"])
        assert replica.agent.metrics().value("kubeletdnat_gateway_draining", holder=old.name) == 1
    assert (errors, replica.agent.metrics()[FAILOVERS]) == ([], 0)
    assert len(replica.agent.logs(msg="chose a gateway")) == choices + 1
    world.forget_flows()
    assert all(each.echoes(timeout=PATIENCE) for each in opened)

    for each in opened:
        each.close()
    assert old.agent.process.wait() == 0
    assert not old.agent.logs(msg="leaving while replicas still use us")
    world.remove(old)
    assert world.gateway_leases().keys() == {each.key for each in world.gateways}


def test_at_the_timeout_or_a_second_signal_the_streams_are_reset(lab, api, streams):
    world = Gateways.of(lab, api, gateways=1)
    world.start("--drain-timeout", "2s")
    (replica,), (first,) = world.replicas, world.gateways
    stream, *_ = streams(world, replica)
    second = world.replace(first, *PATIENT)
    assert is_reset(stream)
    assert first.agent.logs(msg="leaving while replicas still use us")

    # With nobody to take over, it goes on serving for as long as there is a stream.
    stream, *_ = streams(world, replica)
    second.agent.process.signal(signal.SIGTERM)
    consistently(lambda: stream.echoes() and world.carrier(replica) is second, 6)
    assert second.agent.stop() == 0
    assert is_reset(stream)


def test_a_call_that_is_under_way_gets_its_answer_and_its_connection_is_then_closed(lab, api):
    world = Gateways.of(lab, api)
    world.start("--extra-port", "8443", *PATIENT)
    (replica,), (worker,) = world.replicas, world.workers
    old = world.in_use_by(replica)
    with worker.host.socket() as server:
        server.bind(("", 8443))
        server.listen()
        with replica.host.dial(worker.address, 8443) as client, server.accept()[0] as webhook:
            client.send(b"?")
            old.agent.process.signal(signal.SIGTERM)
            eventually(lambda: world.in_use_by(replica) is not old)
            consistently(lambda: old.agent.process.running, 0.6)
            webhook.send(b"!")
            assert client.recv(1) == b"!"
            assert old.agent.process.wait() == 0


def test_busy_webhook_calls_outlive_the_gateways(lab, api, punctual):
    """The benchmark counts the failures in many more replacements."""
    world = Gateways.of(lab, api)
    world.start(*PATIENT)
    with BusyWebhook(world) as webhook:
        eventually(lambda: webhook.calls > 20)
        for _ in range(2):
            world.replace(world.in_use_by(world.replicas[0]), *PATIENT)
        calls = webhook.calls
        eventually(lambda: webhook.calls > calls + 20)
    assert len(webhook.failures) <= 2
