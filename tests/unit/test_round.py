"""The round over a scripted kernel: order, scope, backoff and status. The lab tests the real one."""

import logging
import math
import time
from collections import defaultdict
from copy import deepcopy
from functools import partial
from ipaddress import ip_address, ip_network
from types import SimpleNamespace

import pytest

from chains.addresses import Destination
from chains.errors import KernelError
from chains.ruleset import Change, Difference
from kubeletdnat.cluster.node import Announcement, Node, NodeAddress
from kubeletdnat.cluster.snapshot import Snapshot
from kubeletdnat.config import Config
from kubeletdnat.doctor.inspection import Inspection
from kubeletdnat.host.routes import RouteDiff
from kubeletdnat.plan.gateways import Choice
from kubeletdnat.plan.network import Link, LocalNetwork
from kubeletdnat.sync.kernel import Drift
from kubeletdnat.sync.once import run_to_the_end
from kubeletdnat.sync.outcomes import Outcome, Result, Scope, Step, Trigger
from kubeletdnat.sync.round import Round
from kubeletdnat.wireguard.flows import Heard
from kubeletdnat.wireguard.peers import PeerDiff
from tests.lab.mesh import made_up_key
from tests.unit.observing import observed

CHANGES, KERNEL, PATH = Scope.CHANGES, Scope.KERNEL, Scope.PATH
CONFIG = Config(access_networks=(ip_network("10.254.0.0/16"),), wireguard=True)
NETWORK = LocalNetwork(Link(7, "wg0", True, True, 1420, "wireguard", ""), prefixes={(4, 0): {0}})
NO_DRIFT = Drift([], RouteDiff([], []), Difference(), PeerDiff([], []), [], [])
BROKEN, WROTE = KernelError("broken"), Outcome(Result.WROTE)
REPAIR = Outcome(Result.WROTE, is_repair=True)
LATER = math.inf


class Lock:
    is_ours = is_anothers = False
    takings = 0

    def __enter__(self):
        if self.is_anothers:
            raise KernelError("another writer")
        self.is_ours, self.takings = True, self.takings + 1

    def __exit__(self, *_):
        self.is_ours = False


class ScriptedKernel:
    """Each step gives or raises the next thing in its script, and after that finds nothing to do."""

    public_key = made_up_key("us")
    choice = SimpleNamespace(backend=SimpleNamespace(name="scripted"), why="it is a test")

    def __init__(self):
        self.script, self.calls, self.deltas, self.lock = defaultdict(list), [], [], Lock()
        self.network, self.drift, self.unreadable, self.comparisons = NETWORK, NO_DRIFT, {}, 0
        self.steps = {step: partial(self.run, step) for step in Step}
        self.routes = SimpleNamespace(network=LocalNetwork(), read=self.read)
        self.tunnel = SimpleNamespace(
            choice=Choice(),
            peers=SimpleNamespace(live={}),
            flows=SimpleNamespace(heard=Heard()),
            examine=lambda steers: Choice(),
            round_trips=dict,
            observe=lambda desired: None,
            settle=lambda: False,
            abandon_streams=lambda: None,
        )

    def note(self, desired):
        self.deltas.append(desired.delta)

    def run(self, step, desired, scope):
        assert self.lock.is_ours
        self.calls.append((step, scope))
        self.desired = desired
        answer = self.script[step].pop(0) if self.script[step] else Outcome()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def reframe(self, frame):
        pass

    def read(self):
        self.routes.network = self.network
        return self.network

    def compare(self, desired, steps):
        self.comparisons += 1
        return self.drift, self.unreadable


def node(number, **fields):
    addresses = (NodeAddress("InternalIP", f"10.1.1.{number}"),)
    fields = {"announcement": Announcement(made_up_key(number)), **fields}
    return Node(f"n{number}", "1", True, addresses, **fields)


def lacking(*numbers):
    keys = (Destination(ip_address(f"10.1.1.{number}"), 10250) for number in numbers)
    return NO_DRIFT._replace(rules=Difference({key: Change(None, key.address) for key in keys}))


@pytest.fixture
def kernel():
    return ScriptedKernel()


@pytest.fixture
def fresh(kernel):
    sync = Round(CONFIG, kernel)
    sync.observe(observed([node(1), node(2)]))
    return sync


@pytest.fixture
def sync(fresh, kernel):
    """After its first round."""
    fresh.run(0)
    kernel.calls.clear()
    return fresh


@pytest.fixture
def said(caplog):
    caplog.set_level(logging.INFO)
    return lambda: [(record.levelname, record.msg) for record in caplog.records]


class TestOrderAndScope:
    def test_the_first_round_runs_each_step_in_order_and_trusts_nothing(self, fresh, kernel):
        assert not fresh.status.is_programmed
        assert fresh.run(0).is_programmed
        assert kernel.calls == [(step, KERNEL) for step in Step]
        assert fresh.next_due() == math.inf

    def test_a_new_node_costs_only_its_changes(self, sync, kernel):
        kernel.script[Step.RULES] = [WROTE]
        sync.observe(observed([node(3)]))
        assert kernel.calls == []
        assert [str(key) for key in kernel.deltas[-1].translations] == ["10.1.1.3:10250"]
        sync.run(0)
        assert kernel.calls == [(Step.RULES, CHANGES), (Step.PEERS, CHANGES), (Step.CONNTRACK, CHANGES)]

    def test_a_new_key_touches_no_rule(self, sync, kernel):
        sync.observe(observed([node(1, announcement=Announcement(made_up_key("new")))]))
        assert list(sync.run(0).outcomes) == [Step.PEERS]

    def test_a_change_that_changes_nothing_runs_nothing_and_takes_no_lock(self, sync, kernel):
        sync.observe(observed([node(1)]))
        assert (sync.run(time.monotonic()).outcomes, kernel.lock.takings) == ({}, 1)

    def test_a_repair_runs_from_the_drift_check_to_the_sweep_in_one_round(self, sync, kernel):
        kernel.script |= {Step.DRIFT_CHECK: [Outcome(Result.TOUCHED)], Step.RULES: [Outcome(Result.RESTORED)]}
        sync.trigger(Trigger.RULES_COMMITTED)
        sync.run(0)
        assert kernel.calls[1:] == [
            (Step.RULES, KERNEL),
            (Step.LEFTOVERS, KERNEL),
            (Step.CONNTRACK, PATH),
            (Step.STREAMS, KERNEL),
        ]

    def test_a_resync_does_not_read_untouched_rules(self, sync):
        sync.trigger(Trigger.RESYNC)
        assert {Step.DRIFT_CHECK, Step.RULES} & sync.run(0).outcomes.keys() == {Step.DRIFT_CHECK}

    def test_routes_are_planned_from_the_network_as_it_is_now(self, sync, kernel):
        kernel.network = NETWORK._replace(tunnel=NETWORK.tunnel._replace(number=8))
        sync.trigger(Trigger.NETWORK_CHANGED)
        assert sync.run(0).network == kernel.network
        assert {route.link for route in kernel.desired.routing.routes} == {None, 8}
        assert sync.next_due() == math.inf

    def test_an_api_server_that_moves_into_our_network_is_given_way_at_once(self, sync, said):
        sync.observe(observed(api=[Destination(ip_address("10.254.9.9"), 443)]))
        for _ in range(2):
            assert "the API server" in sync.run(0).refusals[0]
        assert said() == [("ERROR", "route refused")]

    def test_inspecting_runs_no_step_and_takes_no_lock(self, kernel):
        kernel.drift, kernel.unreadable = lacking(1), {Step.PEERS: "no wg"}
        nodes = {each.name: each for each in (node(1), node(2))}
        found = Inspection(CONFIG, kernel, Snapshot(nodes, {}, frozenset(), "a test"))
        assert (found.drift, found.unreadable, found.network) == (lacking(1), kernel.unreadable, NETWORK)
        assert (kernel.calls, kernel.lock.takings) == ([], 0)


class TestFailures:
    @pytest.mark.parametrize("error", [BROKEN, OSError("broken")])
    def test_a_failing_step_holds_up_no_other_and_is_tried_again_later(self, fresh, kernel, error):
        kernel.script[Step.ROUTES] = [error]
        began = time.monotonic()
        status = fresh.run(began)
        assert (status.failures, list(status.outcomes)) == ({Step.ROUTES: "broken"}, list(Step))
        assert fresh.next_due() >= began + 0.05
        status = fresh.run(began)
        assert (status.failures, status.outcomes) == ({Step.ROUTES: "broken"}, {})
        assert fresh.run(fresh.next_due()).failures == {}

    def test_a_bug_is_not_retried_and_frees_the_lock(self, fresh, kernel):
        kernel.script[Step.RULES] = [ZeroDivisionError()]
        with pytest.raises(ZeroDivisionError):
            fresh.run(0)
        assert not kernel.lock.is_ours

    @pytest.mark.parametrize("step", Step)
    def test_only_the_steps_that_carry_packets_decide_readiness(self, fresh, kernel, step):
        kernel.script[step] = [BROKEN]
        assert fresh.run(0).is_programmed == (step not in (Step.LINK, Step.ROUTES, Step.RULES, Step.PEERS))

    def test_a_later_failure_does_not_undo_readiness_or_the_count_of_rules(self, sync, kernel):
        kernel.script[Step.RULES] = [BROKEN]
        sync.observe(observed([node(3)]))
        status = sync.run(0)
        assert (status.is_programmed, status.rules, sync.run(LATER).rules) == (True, 2, 3)

    def test_a_failure_and_its_end_are_each_said_once(self, fresh, kernel, said):
        kernel.script[Step.FORWARDING] = [BROKEN] * 3
        for _ in range(5):
            fresh.run(LATER)
        assert said() == [("ERROR", "a step failed; trying again"), ("INFO", "the step works again")]


class TestTheLock:
    def test_it_is_held_once_for_the_whole_round(self, fresh, kernel):
        fresh.run(0)
        assert (kernel.lock.takings, kernel.lock.is_ours) == (1, False)

    def test_while_another_has_it_due_steps_fail_and_afterwards_they_read_the_kernel(self, sync, kernel):
        kernel.lock.is_anothers = True
        sync.observe(observed([node(3)]))
        assert sync.run(0).failures == dict.fromkeys((Step.RULES, Step.PEERS), "another writer")
        assert kernel.calls == []
        kernel.lock.is_anothers = False
        assert sync.run(LATER).failures == {}
        assert kernel.calls[:2] == [(Step.RULES, KERNEL), (Step.PEERS, KERNEL)]

    def test_a_network_that_was_never_read_is_not_said_to_lack_the_tunnel(self, fresh, kernel, said):
        kernel.lock.is_anothers = True
        fresh.run(0)
        assert {message for _, message in said()} == {"a step failed; trying again"}


class TestRepairs:
    def test_a_first_write_is_no_repair(self, fresh, kernel, said):
        kernel.script[Step.RULES] = [BROKEN, REPAIR]
        fresh.run(0)
        assert fresh.run(LATER).outcomes[Step.RULES] == WROTE
        assert ("INFO", "updated rules") in said()

    def test_a_later_write_that_no_change_called_for_is_one(self, sync, kernel, said):
        kernel.script[Step.RULES] = [REPAIR]
        sync.trigger(Trigger.FULL_READ)
        assert sync.run(0).outcomes[Step.RULES].is_repair
        assert said() == [("WARNING", "repaired rules that somebody else changed")]

    def test_a_step_that_wrote_nothing_repaired_nothing(self, sync, kernel):
        kernel.script[Step.ROUTES] = [Outcome(is_repair=True)]
        sync.trigger(Trigger.NETWORK_CHANGED)
        assert not sync.run(0).outcomes[Step.ROUTES].is_repair

    def test_each_change_of_the_tunnel_is_said_once(self, sync, kernel, said):
        for tunnel in (None, None, NETWORK.tunnel):
            kernel.network = NETWORK._replace(tunnel=tunnel)
            sync.trigger(Trigger.NETWORK_CHANGED)
            sync.run(0)
        assert said() == [("WARNING", "the VPN interface is missing"), ("INFO", "the VPN interface is up")]


class TestCounts:
    @pytest.fixture
    def failing(self, sync, kernel):
        """The rules of a third node cannot be written, and a fourth has a problem of its own."""
        kernel.script[Step.RULES], kernel.drift = [BROKEN], lacking(3, 4)
        sync.observe(observed([node(3), node(4, announcement=Announcement())]))
        return sync

    def test_only_the_nodes_that_a_failure_hurts_are_pending(self, failing):
        assert failing.run(0).nodes == {"programmed": 2, "pending": 1, "no-key": 1}
        assert failing.run(LATER).nodes == {"programmed": 3, "pending": 0, "no-key": 1}

    def test_all_are_pending_if_the_kernel_cannot_be_read(self, failing, kernel):
        kernel.unreadable = {Step.RULES: "broken"}
        assert failing.run(0).nodes == {"programmed": 0, "pending": 3, "no-key": 1}

    def test_all_are_pending_without_the_interface(self, fresh, kernel):
        kernel.script[Step.LINK] = [BROKEN]
        assert fresh.run(0).nodes == {"programmed": 0, "pending": 2}

    def test_between_tries_the_count_stands_and_the_kernel_is_not_read(self, failing, kernel):
        assert failing.run(0).nodes == failing.run(0).nodes
        assert kernel.comparisons == 1

    def test_between_tries_no_count_falls_below_zero(self, failing):
        failing.run(0)
        failing.observe(observed(dict.fromkeys(["n1", "n2", "n3"])))
        assert failing.run(0).nodes == {"programmed": 0, "pending": 0, "no-key": 1}

    def test_a_failure_that_hurts_no_node_reads_nothing(self, fresh, kernel):
        kernel.script[Step.CONNTRACK] = [BROKEN]
        assert (fresh.run(0).nodes, kernel.comparisons) == ({"programmed": 2, "pending": 0}, 0)

    def test_a_status_never_changes_afterwards(self, failing):
        status = failing.run(0)
        copy = deepcopy(status)
        failing.observe(observed({"n4": None, "n5": node(5)}))
        assert failing.run(LATER) != status == copy


class TestToTheEnd:
    @pytest.fixture(autouse=True)
    def long_sweep(self, kernel):
        kernel.script[Step.CONNTRACK] = [Outcome(resume_at=1)] * 3 + [Outcome()]

    def test_unfinished_work_is_finished_and_the_writes_are_reported(self, fresh, kernel):
        kernel.script[Step.RULES] = [WROTE]
        assert run_to_the_end(fresh).outcomes[Step.RULES].wrote
        assert kernel.script[Step.CONNTRACK] == []

    def test_a_failing_step_runs_once_and_does_not_cut_the_sweep_short(self, fresh, kernel):
        kernel.script[Step.ROUTES] = [BROKEN] * 9
        assert run_to_the_end(fresh).failures == {Step.ROUTES: "broken"}
        assert (len(kernel.script[Step.ROUTES]), kernel.script[Step.CONNTRACK]) == (8, [])

    def test_a_failure_of_the_unfinished_work_is_reported(self, fresh, kernel):
        kernel.script[Step.CONNTRACK][2] = BROKEN
        assert run_to_the_end(fresh).failures == {Step.CONNTRACK: "broken"}
