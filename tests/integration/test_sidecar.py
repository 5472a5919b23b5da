"""The main job on every backend: Nodes change, and real packets follow."""

import signal

import pytest

from tests.lab import ACCESS_V4, LAYOUTS, consistently, eventually, node


@pytest.fixture
def start(pod, flags, backend):
    return lambda *more: pod.sidecar(*flags, "--backend", backend, *more).wait_ready()


def test_packets_follow_a_node_through_its_life(topology, pod, api, start, backend):
    topology.add_node("first", internal="10.1.1.11", external="192.0.2.101")
    assert pod.ask("192.0.2.101") is None

    start()
    assert set(pod.netfilter()) == {backend}
    assert pod.ask("192.0.2.101") == pod.ask("10.1.1.11") == "first"

    topology.add_node("second", internal="10.1.1.12")
    eventually(lambda: pod.ask("10.1.1.12"), equals="second")

    topology.serve("second", "10.1.2.22")
    api.set_addresses("second", internal="10.1.2.22")
    eventually(lambda: pod.ask("10.1.2.22"), equals="second")
    assert pod.ask("10.1.1.12") is None

    topology.listeners.listen(10351)
    api.set_port("second", 10351)
    eventually(lambda: pod.ask("10.1.2.22", 10351), equals="second")
    assert pod.ask("10.1.2.22", 10250) is None

    api.delete_node("second")
    eventually(lambda: pod.ask("10.1.2.22", 10351) is None)
    assert pod.ask("192.0.2.101") == "first"
    assert topology.leaked() == 0


@pytest.mark.parametrize("backend", LAYOUTS)
def test_an_external_address_follows_when_only_the_internal_one_changes(topology, pod, api, start):
    topology.add_node("worker", internal="10.1.1.11", external="192.0.2.101")
    start()
    topology.serve("worker", "10.1.1.99")
    api.set_addresses("worker", internal="10.1.1.99", external="192.0.2.101")
    eventually(lambda: (answer := pod.call("192.0.2.101")) and answer.address, equals="10.1.1.99")


def test_heartbeats_resyncs_and_a_restart_write_nothing(topology, pod, api, start):
    long_name = ".".join(["n" * 62] * 4) + "x" * 2
    assert len(long_name) == 253
    topology.add_node(long_name, internal="10.1.1.11", annotations={"note": "größe 節点 \u202e"})
    sidecar = start("--resync-period", "100ms")
    assert pod.ask("10.1.1.11") == long_name
    writes = pod.writes()

    for _ in range(20):
        api.heartbeat(long_name)
    api.set_ready(long_name, False)
    api.patch_node(long_name, {"metadata": {"labels": {"new": "label"}}})
    consistently(lambda: pod.writes() == writes)
    assert sidecar.metrics()["kubeletdnat_drift_repairs_total"] == 0

    sidecar.stop()
    start()
    assert pod.writes() == writes


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("backend", LAYOUTS)
def test_a_signal_ends_it_cleanly_and_traffic_goes_on(topology, pod, start, number):
    topology.add_node("worker", internal="10.1.1.11")
    sidecar = start()
    stream, before = pod.stream("10.1.1.11"), pod.netfilter()

    sidecar.process.signal(number)
    assert sidecar.process.wait(5) == 0
    assert pod.netfilter() == before
    assert stream.echoes(100_000)
    assert pod.ask("10.1.1.11") == "worker"


def test_foreign_rules_are_untouched(topology, pod, api, start, backend):
    variant = "legacy" if backend == "iptables-legacy" else "nft"
    comment = 'say "hi" \udcff\nCOMMIT\n-A node-access-dnat -j RETURN'
    for rule in (
        ["-N", "theirs"],
        ["-A", "theirs", "-d", "203.0.113.9", "-j", "DNAT", "--to-destination", "203.0.113.10"],
        ["-A", "OUTPUT", "-m", "comment", "--comment", comment, "-j", "theirs"],
        ["-A", "POSTROUTING", "-o", "eth9", "-j", "MASQUERADE"],
    ):
        pod.run(f"iptables-{variant}", "-t", "nat", *rule)
    pod.nft("table inet theirs { chain c { type filter hook output priority 0; }; }\n")
    before = pod.netfilter()

    topology.add_node("worker", internal="10.1.1.11")
    sidecar = start()
    topology.add_node("other", internal="10.1.1.12")
    eventually(lambda: pod.ask("10.1.1.12"), equals="other")
    sidecar.stop()
    writes = pod.writes()
    start().stop()
    assert pod.writes() == writes

    pod.kubeletdnat("cleanup")
    assert pod.netfilter() == before


@pytest.mark.parametrize("backend", LAYOUTS)
def test_a_replacement_keeps_the_rule_that_it_shares_with_a_dead_node(topology, pod, api, start):
    topology.add_node("dead", internal="10.1.1.11", ready=False)
    sidecar = start()
    writes = pod.writes()

    api.add_node("replacement", "10.1.1.11")
    eventually(lambda: sidecar.metrics()["kubeletdnat_nodes"], equals=2)
    api.delete_node("dead")
    eventually(lambda: sidecar.metrics()["kubeletdnat_nodes"], equals=1)
    assert pod.writes() == writes
    assert pod.ask("10.1.1.11") == "dead"  # the machine at that address


@pytest.mark.parametrize("backend", LAYOUTS)
def test_a_node_that_claims_what_is_not_its_own_harms_nobody(topology, pod, api, start):
    topology.add_node("honest", internal="10.1.1.11", external="192.0.2.101")
    sidecar = start("--allowed-port=any")
    api_address, api_port = api.url.removeprefix("https://").split(":")
    topology.add_node("thief", internal="10.1.1.66", external="192.0.2.101")
    topology.add_node("usurper", internal="10.1.1.67", external=api_address, port=int(api_port))
    api.add_node("injector", "10.1.1.68 -j ACCEPT\nCOMMIT", "192.0.2.010")

    def count(state):
        return sidecar.metrics().value("kubeletdnat_nodes", state=state)

    eventually(
        lambda: [count(state) for state in ("address-taken", "protected", "no-address")], equals=[1, 1, 1]
    )
    assert pod.ask("192.0.2.101") == "honest"
    assert pod.ask("10.1.1.66") == "thief"
    assert pod.kubeletdnat("status").returncode == 0  # a fresh connection still finds the API server
    assert "192.0.2.8" not in str(pod.netfilter())

    api.heartbeat("thief")
    topology.add_node("later", internal="10.1.1.12")
    eventually(lambda: pod.ask("10.1.1.12"), equals="later")
    (complaint,) = sidecar.logs(node="thief")
    assert (complaint["reason"], complaint["level"]) == ("address-taken", "warning")
    assert "honest" in complaint["detail"]


@pytest.mark.parametrize("backend", LAYOUTS)
def test_a_floating_address_moves_when_its_holder_stops_being_ready(topology, pod, api, start):
    topology.add_node("a-holder", internal="10.1.1.11", external="192.0.2.101")
    topology.add_node("b-heir", internal="10.1.1.12", external="192.0.2.101")
    start()
    assert pod.ask("192.0.2.101") == "a-holder"
    api.set_ready("a-holder", False)
    eventually(lambda: pod.ask("192.0.2.101"), equals="b-heir")


def test_a_split_layout_carries_packets_and_folds_back(topology, pod, api, start):
    addresses = {f"node-{n}": (f"10.1.{n % 3}.{n + 1}", f"203.0.113.{n * 6}") for n in range(40)}
    for name, (internal, _) in addresses.items():
        topology.serve(name, internal)
    topology.add_node("stays", internal="10.1.9.9")
    start("--max-chain-rules", "8")
    flat = pod.netfilter()

    api.add_nodes(node(name, *both) for name, both in addresses.items())
    eventually(lambda: all(pod.ask(address) == name for name, both in addresses.items() for address in both))
    for name in addresses:
        api.delete_node(name)
        assert pod.ask("10.1.9.9") == "stays"
    eventually(pod.netfilter, equals=flat)


def test_a_selector_follows_labels(topology, pod, api, flags):
    topology.add_node("in", internal="10.1.1.11", labels={"zone": "a"})
    topology.add_node("out", internal="10.1.1.12", labels={"zone": "b"})
    pod.sidecar(*flags, "--selector", "zone in (a, c),!edge").wait_ready()
    assert (pod.ask("10.1.1.11"), pod.ask("10.1.1.12")) == ("in", None)

    api.patch_node("in", {"metadata": {"labels": {"edge": "yes"}}})
    api.patch_node("out", {"metadata": {"labels": {"zone": "c"}}})
    eventually(lambda: (pod.ask("10.1.1.11"), pod.ask("10.1.1.12")), equals=(None, "out"))


def test_every_flag_can_come_from_the_environment(topology, pod, api):
    topology.add_node("worker", internal="10.1.1.11")
    topology.listeners.listen(9100)
    environment = {
        "KUBECONFIG": str(api.kubeconfig()),
        "KUBELETDNAT_NODE_ACCESS_NETWORK": ACCESS_V4,
        "KUBELETDNAT_EXTRA_PORT": "9100,9101",
        "KUBELETDNAT_LOG_DEBUG": "true",
    }
    sidecar = pod.sidecar(env=environment).wait_ready()
    assert pod.ask("10.1.1.11", 9100) == "worker"

    api.set_port("worker", 10351)
    (record,) = eventually(lambda: sidecar.logs(msg="node changed"))
    assert record["changes"] == ["port: 10250 -> 10351"]


@pytest.mark.parametrize("backend", LAYOUTS)
def test_a_burst_of_nodes_merges_into_fewer_writes(pod, api, start):
    sidecar = start()
    writes = pod.writes()
    api.add_nodes(node(f"node-{n}", f"10.1.{n // 200}.{n % 200 + 1}") for n in range(300))
    eventually(lambda: sidecar.metrics()["kubeletdnat_rules"], timeout=30, equals=300)
    assert pod.writes() - writes < 200
