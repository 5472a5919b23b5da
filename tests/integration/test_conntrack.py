"""A connect that began under the wrong rules succeeds on a retransmit, and no stream pays for that."""

from tests.integration.connects import begin_connect, who_answers
from tests.lab import eventually, find


def begin_tracked(host, address):
    """Returns once the kernel tracks it, unanswered."""
    connection = begin_connect(host, address)
    assert "UNREPLIED" in host.sh(f"conntrack -L -d {address} -p tcp --sport {connection.getsockname()[1]}")
    return connection


def test_a_connect_just_ahead_of_its_rule_succeeds_and_streams_live_on(topology, pod, api, flags, backend):
    topology.silence_seed()
    topology.add_node("old", internal="10.1.1.11", external="192.0.2.101")
    sidecar = pod.sidecar(*flags, "--backend", backend).wait_ready()
    stream = pod.stream("192.0.2.101")
    early, bystander = begin_tracked(pod, "10.1.1.12"), begin_tracked(pod, "203.0.113.7")

    api.set_addresses("old", internal="10.1.1.99", external="192.0.2.101")  # the stream's rule changes too
    topology.add_node("new", internal="10.1.1.12")
    assert who_answers(early, 40) == "new"
    assert stream.echoes(100_000)
    assert sidecar.metrics()["kubeletdnat_conntrack_deletions_total"] == 1
    bystander.close()


def test_a_connect_that_missed_the_masquerade_succeeds_once_that_is_repaired(topology, pod, flags):
    topology.add_node("worker", internal="10.1.1.11")
    pod.kubeletdnat("reconcile", *flags)
    pod.nft("flush chain inet kubeletdnat hide\n")
    hanging = begin_tracked(pod, "10.1.1.11")
    pod.kubeletdnat("reconcile", *flags)
    assert who_answers(hanging, 40) == "worker"


def test_after_a_failed_write_the_newest_state_lands_with_no_further_event(topology, pod, api, flags):
    topology.silence_seed()
    broken = pod.directory / "broken"
    pod.shim("iptables-nft-restore", f'[ -e {broken} ] && exit 4\nexec {find("iptables-nft-restore")} "$@"')
    topology.add_node("stays", internal="10.1.1.10")
    sidecar = pod.sidecar(*flags, "--backend", "iptables-nft", "--resync-period", "1h").wait_ready()
    early = begin_tracked(pod, "10.1.1.11")

    broken.touch()
    topology.add_node("first", internal="10.1.1.11")
    eventually(lambda: sidecar.metrics().value("kubeletdnat_failures_total", step="rules") >= 2)
    topology.add_node("second", internal="10.1.1.12")
    eventually(lambda: sidecar.metrics()["kubeletdnat_nodes"], equals=3)
    assert pod.ask("10.1.1.10") == "stays"
    assert sidecar.ready()

    broken.unlink()
    assert who_answers(early, 40) == "first"
    assert pod.ask("10.1.1.12") == "second"
    assert len(sidecar.logs(level="error")) == 1
    assert sidecar.metrics()["kubeletdnat_drift_repairs_total"] == 0


def test_a_connect_that_left_by_the_wrong_way_succeeds_once_the_routes_are_back(topology, pod, flags):
    topology.silence_seed()
    topology.add_node("worker", internal="10.1.1.11")
    pod.kubeletdnat("reconcile", *flags, "--no-routes")
    hanging = begin_tracked(pod, "10.1.1.11")
    pod.kubeletdnat("reconcile", *flags)
    assert who_answers(hanging, 40) == "worker"


def test_a_write_that_commits_and_then_fails_still_cleans_up(topology, pod, flags):
    topology.silence_seed()
    once = pod.directory / "once"
    pod.shim("iptables-nft-restore", f'{find("iptables-nft-restore")} "$@"; ! rm {once}')
    pod.sidecar(*flags, "--backend", "iptables-nft", "--resync-period", "1h").wait_ready()
    early = begin_tracked(pod, "10.1.1.11")
    once.touch()
    topology.add_node("worker", internal="10.1.1.11")
    assert who_answers(early, 40) == "worker"
    assert not once.exists()
