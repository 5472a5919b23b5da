"""Nodes that want one access address: a call reaches the right node or none, and never the seed."""

import itertools
import json
import re
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.integration.files import from_file
from tests.integration.patient import Diagnosis, Patient
from tests.lab import ACCESS_V4, LAYOUTS, consistently, eventually, node
from tests.lab.gateways import Gateways
from tests.lab.mesh import PATIENCE, RIGHTS
from tests.lab.rbac import READ_NODES
from tests.lab.release import OLD

# Two pairs. In each, the first is the older.
NODES = {"a-old": "10.2.1.5", "b-new": "10.3.1.5", "c-old": "10.2.7.7", "d-new": "10.3.7.7"}
REMOTE = ["--remote-network", "10.2.0.0/15"]
ONLY_THE_NEWER = ["--node-cidr", "10.1.0.0/16,10.3.0.0/16"]

_COUNT_STRAYS = """
table ip lab_strays {
    counter strays { }
    chain arriving {
        type filter hook prerouting priority raw
        ip daddr { 10.2.0.0/15, 10.254.0.0/16, 250.0.0.0/8 } counter name strays drop
    }
}
"""


class Clashes(Gateways):
    """One gateway, the node `worker` that clashes with nobody, and two replicas."""

    def __init__(self, lab, api, *flags):
        super().__init__(lab, api)
        self.common_flags += flags
        self.worker = self.add_worker("worker")
        self.worker.host.ip("route add local 10.2.0.0/15 dev lo")
        self.router.ip(f"route add 10.2.0.0/15 via {self.worker.address}")
        for name, address in NODES.items():
            self.worker.listeners.register(name, address)
            api.add_node(name, address)
        self.with_remote, self.without = self.add_replica("with-remote"), self.add_replica("without")
        self.gateway = self.add_gateway()
        for machine in (self.with_remote, self.gateway):
            machine.extra_flags += REMOTE
        self.seed.switch.host.nft(_COUNT_STRAYS)
        self.outcomes = Counter()
        self.start()

    def flags(self, role):
        flags = ["--wireguard", "--role", role, "--kubeconfig", self.kubeconfig(role)]
        return [*flags, "--node-access-network", ACCESS_V4, *self.common_flags]

    def paths(self, replica):
        return [(replica.host, self.worker.address, "worker")]

    def strays(self):
        return int(
            re.search(r"packets (\d+)", self.seed.switch.host.nft("list counter ip lab_strays strays\n"))[1]
        )

    def delete(self, name):
        self.api.delete_node(name)
        count = len(self.api.list_nodes())
        for replica in self.replicas:
            eventually(lambda one=replica: one.agent.metrics()["kubeletdnat_nodes"], equals=count)

    def start_odd_gateway(self):
        odd = self.add_gateway()
        odd.start(*REMOTE, *ONLY_THE_NEWER).wait_ready()
        self.wait_connected()
        return odd

    def wait_for_move_to(self, gateway):
        eventually(lambda: set(map(self.in_use_by, self.replicas)), PATIENCE, equals={gateway})

    @contextmanager
    def dialling(self, phase, names, least):
        """Both replicas dial these nodes throughout the block, and at least so often in all."""
        is_over = threading.Event()

        def keep_dialling(replica, patience):
            outcomes, in_turn = Counter(), itertools.cycle(names)
            while outcomes.total() < least / 4 or not is_over.wait(0.005):
                name = next(in_turn)
                try:
                    with replica.host.stream(NODES[name], timeout=patience) as stream:
                        outcome = "right" if stream.answer.name == name else "wrong"
                except OSError as error:
                    outcome = "refused" if isinstance(error, ConnectionRefusedError) else "no answer"
                outcomes[phase, replica.name, outcome] += 1
            return outcomes

        with ThreadPoolExecutor(4) as threads:
            callers = [(self.with_remote, 10), (self.without, 0.2)] * 2
            loops = [threads.submit(keep_dialling, *caller) for caller in callers]
            try:
                yield
            finally:
                is_over.set()
        self.outcomes += sum((loop.result() for loop in loops), Counter())

    def seen(self, phase, replica):
        return {outcome for *where, outcome in self.outcomes if where == [phase, replica.name]}


def doctor(machine):
    return Diagnosis(machine.host.kubeletdnat("doctor", *machine.flags, "-o", "json", check=False))


@pytest.mark.parametrize("backend", LAYOUTS)
def test_of_ten_thousand_connects_none_reaches_another_node_or_the_seed(lab, api, backend):
    world = Clashes(lab, api, "--backend", backend)
    first_pair, second_pair = list(NODES)[:2], list(NODES)[2:]

    with world.dialling("flapping", first_pair, 2500):
        for _ in range(20):
            api.set_ready("a-old", False)
            api.set_ready("a-old", True)
    eventually(lambda: world.without.host.ask(NODES["a-old"]), equals="a-old")
    with world.gateway.agent.paused():
        with world.dialling("lagging", first_pair, 2500):
            for ready in (False, True) * 5 + (False,):
                api.set_ready("a-old", ready)
        world.delete("a-old")
        with world.dialling("handover", ["b-new"], 2500):
            pass
    eventually(lambda: world.without.host.ask(NODES["b-new"]), PATIENCE, equals="b-new")

    odd = world.start_odd_gateway()
    with world.dialling("moving", second_pair, 500):
        world.gateway.agent.stop()
        world.wait_for_move_to(odd)
    with world.dialling("other flags", second_pair, 2000):
        assert world.unreached() == []

    print(*(f"{key}: {count}" for key, count in sorted(world.outcomes.items())), sep="\n")
    print("packets in the seed:", strays := world.strays())
    assert world.outcomes.total() >= 10_000
    assert ([key for key in world.outcomes if "wrong" in key], strays) == ([], 0)
    for phase in ("flapping", "lagging", "handover", "other flags"):
        assert world.seen(phase, world.with_remote) == {"right"}, phase
    assert world.seen("flapping", world.without) >= {"right", "refused"}
    assert world.seen("handover", world.without) == world.seen("other flags", world.without) == {"refused"}
    assert not world.without.host.ask("10.2.0.1", timeout=0.1)
    assert world.strays(), "the counter sees nothing"


def test_a_connect_that_waits_out_a_failover_does_not_reach_the_next_gateways_node(lab, api):
    world = Clashes(lab, api)
    odd = world.start_odd_gateway()
    eventually(lambda: world.answering(world.without), equals=2)
    world.gateway.filter("forward", "tcp dport 10250 drop")
    with ThreadPoolExecutor(200) as threads:
        # So closely that one or another repeats its SYN just after the move.
        connects = []
        for _ in range(200):
            connects.append(threads.submit(world.without.host.ask, NODES["c-old"], timeout=10))
            time.sleep(0.005)
        world.gateway.set_cable("down")
    world.wait_for_move_to(odd)
    assert {each.result() for each in connects} == {None}
    assert world.unreached() == []


def test_a_connect_from_the_port_of_one_that_gave_up_does_not_reach_the_next_gateways_node(lab, api):
    """It would inherit the other's conntrack entry, and so its translation."""
    world = Clashes(lab, api)
    odd = world.start_odd_gateway()
    eventually(lambda: world.answering(world.without), equals=2)
    world.gateway.filter("forward", "tcp dport 10250 drop")

    def is_ever_answered(port):
        for _ in range(5000):
            with world.without.host.socket() as connection:
                connection.bind(("", port))
                connection.settimeout(0.005)
                try:
                    connection.connect((NODES["c-old"], 10250))
                except (TimeoutError, ConnectionAbortedError):
                    continue
                except ConnectionRefusedError:
                    return False
                return True
        raise AssertionError("it was never refused")

    with ThreadPoolExecutor(4) as threads:
        answered = threads.map(is_ever_answered, range(40000, 40004))
        world.gateway.set_cable("down")
        assert list(answered) == [False] * 4
    world.wait_for_move_to(odd)


def test_a_restarted_sidecar_keeps_its_questions_while_it_waits_for_the_nodes(lab, api):
    world = Clashes(lab, api)
    replica = world.without
    user = f"mesh-{replica.role}"

    def metadata():
        return world.leases()[replica.known_key]["metadata"]

    with world.gateway.agent.paused():
        world.delete("a-old")
        asks = eventually(lambda: metadata()["annotations"].get("kubeletdnat.io/asks"))
        replica.agent.process.kill()
        before = metadata()["resourceVersion"]
        api.grant(user, [rule for rule in RIGHTS[replica.role] if rule not in READ_NODES])
        replica.start()
        eventually(lambda: metadata()["resourceVersion"] != before, PATIENCE)
        assert metadata()["annotations"].get("kubeletdnat.io/asks") == asks
        api.grant(user, RIGHTS[replica.role])
        eventually(lambda: replica.agent.logs(node="b-new", reason="unconfirmed"), PATIENCE)
        consistently(lambda: not replica.host.ask(NODES["b-new"]), 2)
    eventually(lambda: replica.host.ask(NODES["b-new"]), PATIENCE, equals="b-new")


def test_the_commands_tell_why_a_node_is_held_back_and_see_no_drift(lab, api):
    world = Clashes(lab, api)
    with_remote, without = world.with_remote, world.without
    with world.gateway.agent.paused():
        world.delete("a-old")
        world.delete("d-new")
        for replica in world.replicas:
            eventually(lambda one=replica: "kubeletdnat.io/asks" in str(world.leases()[one.known_key]))
        doctor(with_remote).finds_nothing()
        doctor(without).blames("node", "b-new: unconfirmed: 10.254.1.5", "gateway is stuck")
        without.command("plan", "--exit-code")
    eventually(lambda: "kubeletdnat.io/asks" not in str(world.leases()), PATIENCE)

    odd = world.start_odd_gateway()
    assert set(map(world.in_use_by, world.replicas)) == {world.gateway}
    world.gateway.agent.stop()
    world.wait_for_move_to(odd)
    difference = "--node-cidr is unset here, and 10.1.0.0/16,10.3.0.0/16 at the gateway"
    doctor(with_remote).warns("gateways", difference)
    found = doctor(without).blames("node", "c-old: settings-differ", "same value").steps["gateways"]
    assert (found["state"], difference in found["detail"]) == ("broken", True)
    assert difference in with_remote.command("status")
    assert [record["detail"] for record in without.agent.logs(msg="a gateway has other flags")] == [
        difference
    ]
    assert [without.host.ask(NODES[name], timeout=5) for name in ("b-new", "c-old")] == ["b-new", None]

    world.gateway = world.add_gateway()
    world.gateway.start(*REMOTE)
    eventually(lambda: without.host.ask(NODES["c-old"]), PATIENCE, equals="c-old")
    assert world.in_use_by(without) is world.gateway


def pair(is_older_ready=True):
    older = node("older", "10.2.1.5", "192.0.2.1", ready=is_older_ready)
    return [older, node("newer", "10.3.1.5", "192.0.2.2", created="2025-01-01T00:00:00Z")]


def test_a_loser_that_a_remote_network_carries_is_reported_as_working(topology, api, flags):
    for name, address in (("a-old", "192.0.2.1"), ("b-new", "192.0.2.2")):
        topology.add_node(name, NODES[name], address)
    flags = [*flags, *REMOTE]
    ends = topology.start_both(*flags, "--probe-period=100ms")
    assert [topology.control_plane.ask(f"192.0.2.{n}", timeout=5) for n in (1, 2)] == ["a-old", "b-new"]
    for end, role in zip(ends, ("control-plane", "gateway"), strict=True):
        assert end.metrics().value("kubeletdnat_nodes", state="programmed") == 2
        eventually(lambda one=end: one.metrics()["kubeletdnat_nodes_reachable"], equals=2)
        patient = Patient(end.host, *flags, "--role", role, nodes=(), programmed=False)
        steps = patient.doctor("b-new").steps
        assert steps["node"]["detail"] == "10.3.1.5 has transit address 250.3.1.5"
        assert {name for name, step in steps.items() if step["state"] != "ok"} <= {"rule"}, steps
        assert "2 of 2 nodes programmed" in patient.status()


@pytest.mark.parametrize("released", ["control_plane", "gateway"])
def test_opposite_the_release_a_dead_holder_sends_nobody_astray(topology, released):
    topology.serve("older", "10.2.1.5")
    topology.serve("newer", "10.3.1.5")
    getattr(topology, released).version = OLD
    for is_ready, answers in ((True, ["older", None]), (False, [None, None])):
        for host, role in ((topology.gateway, "gateway"), (topology.control_plane, "control-plane")):
            host.kubeletdnat("reconcile", *from_file(host, *pair(is_ready)), "--role", role)
        assert [topology.control_plane.ask(address) for address in ("10.2.1.5", "10.3.1.5")] == answers


@pytest.mark.parametrize("backend", LAYOUTS)
def test_a_node_with_no_way_is_refused_and_not_answered_by_the_seed(lab, topology, pod, backend):
    refused = {"10.3.1.5": "newer", "192.0.2.2": "newer", "192.0.2.3": "outside"}
    left_alone = ["192.0.2.4", "192.0.2.5"]
    lab.listeners(topology.seed, "seed")
    topology.seed.ip("\n".join(f"address add {address} dev lo" for address in [*refused, *left_alone]))
    topology.serve("older", "10.2.1.5")
    nodes = [*pair(), node("outside", external=["192.0.2.3", *left_alone])]
    flags = [*from_file(pod, *nodes), "--exclude-cidr=192.0.2.4/32", "--keep-local=192.0.2.5"]
    assert pod.kubeletdnat("reconcile", *flags, "--backend", backend).stdout.startswith("2 rules")

    for address in refused:
        with pytest.raises(ConnectionRefusedError):
            pod.stream(address)
    assert [pod.ask(address, timeout=5) for address in ("192.0.2.1", *left_alone)] == [
        "older",
        "seed",
        "seed",
    ]
    rendered = json.loads(pod.kubeletdnat("render", *flags, "--format=json").stdout)
    assert {each["address"]: each["node"] for each in rendered["refused"]} == refused
    assert {each["node"] for each in rendered["translations"]} == {"older"}
    assert "1 of 3 nodes programmed" in pod.kubeletdnat("status", *flags).stdout


def test_a_node_cannot_capture_the_seeds_database_but_with_kubermatics_controller(
    lab, topology, pod, api, flags
):
    lab.listeners(topology.seed, "seed").listen(5432)
    topology.seed.ip("address add 10.96.0.30 dev lo\naddress add 192.0.2.3 dev lo")
    topology.add_node("hostile", "10.96.0.30", port=5432)
    api.add_node("outside", external="192.0.2.3")

    sidecar = pod.sidecar(*flags).wait_ready()
    assert pod.ask("10.96.0.30", 5432, 5) == "seed"
    assert sidecar.logs(node="hostile", reason="bad-port")
    assert pod.ask("192.0.2.3") is None
    sidecar.stop()

    pod.controller(*flags).wait_ready()
    assert (pod.ask("10.96.0.30", 5432, 5), pod.ask("192.0.2.3", timeout=5)) == ("hostile", "seed")
    assert "No changes. 1 rule on iptables" in pod.kubeletdnat("plan").stdout
