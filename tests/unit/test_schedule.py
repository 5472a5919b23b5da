"""When each step is due, and what follows from what."""

import math

import pytest

from kubeletdnat.sync.outcomes import FOLLOWS, Outcome, Result, Scope, Step, Trigger
from kubeletdnat.sync.schedule import Schedule

CHANGES, KERNEL, PATH = Scope.CHANGES, Scope.KERNEL, Scope.PATH
FAILURE = Outcome(Result.FAILED, error="no")
NETWORK = {Step.LINK: KERNEL, Step.ROUTES: KERNEL, Step.FORWARDING: KERNEL}


def due(schedule, now=0):
    return {step: scope for step in Step if (scope := schedule.scope_if_due(step, now))}


def settle(schedule, now=0):
    for step in Step:
        if schedule.scope_if_due(step, now):
            schedule.record(step, Outcome(), now)
    return schedule


def run(schedule, step, outcome, now=0):
    schedule.request({step: CHANGES})
    schedule.record(step, outcome, now)


@pytest.fixture
def schedule():
    return settle(Schedule(Step))


def test_each_step_starts_out_due_and_doubts_the_kernel():
    schedule = Schedule(Step)
    for step in Step:
        assert schedule.scope_if_due(step, 0) == KERNEL
        schedule.record(step, Outcome(), 0)
    assert (schedule.done_once, schedule.next_due()) == (set(Step), math.inf)


def test_a_step_that_the_role_lacks_is_passed_over():
    schedule = settle(Schedule([Step.RULES]))
    schedule.request({Step.PEERS: KERNEL})
    assert (due(schedule), schedule.next_due()) == ({}, math.inf)


@pytest.mark.parametrize("scopes", [(CHANGES, PATH, KERNEL), (PATH, CHANGES)])
def test_requests_merge_into_the_widest_scope(schedule, scopes):
    for scope in scopes:
        schedule.request({Step.CONNTRACK: scope})
    assert due(schedule) == {Step.CONNTRACK: PATH}


def test_a_step_that_has_worked_trusts_the_kernel_again(schedule):
    schedule.request({Step.PEERS: KERNEL})
    settle(schedule).request({Step.PEERS: CHANGES})
    assert due(schedule) == {Step.PEERS: CHANGES}


@pytest.mark.parametrize(("asked", "retried"), [(CHANGES, KERNEL), (PATH, PATH)])
def test_a_step_that_failed_reads_the_kernel_and_forgets_no_doubt(schedule, asked, retried):
    schedule.request({Step.CONNTRACK: asked})
    schedule.record(Step.CONNTRACK, FAILURE, 0)
    assert due(schedule, 1) == {Step.CONNTRACK: retried}


def test_a_failing_step_backs_off_and_holds_up_no_other(schedule):
    now, pauses = 0.0, []
    for _ in range(10):
        run(schedule, Step.ROUTES, FAILURE, now)
        schedule.request({Step.RULES: CHANGES})
        assert schedule.scope_if_due(Step.RULES, now)
        assert not schedule.scope_if_due(Step.ROUTES, now)
        pauses.append(settle(schedule, now).next_due() - now)
        now = schedule.next_due()
        assert schedule.scope_if_due(Step.ROUTES, now)
    assert pauses == pytest.approx([0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5, 5, 5])


def test_a_request_shortens_a_long_pause_but_cannot_make_the_step_spin(schedule):
    for _ in range(10):
        run(schedule, Step.LINK, FAILURE, 7)
    schedule.request({Step.LINK: CHANGES})
    assert schedule.next_due() == 7.25


def test_a_request_does_not_lengthen_a_short_pause(schedule):
    run(schedule, Step.LINK, FAILURE, 7)
    schedule.request({Step.LINK: CHANGES})
    assert schedule.next_due() == 7.05


def test_a_success_ends_the_backoff(schedule):
    for outcome in (FAILURE, FAILURE, FAILURE, Outcome(), FAILURE):
        run(schedule, Step.LINK, outcome, 7)
    assert schedule.next_due() == 7.05


def test_unfinished_work_resumes_when_it_says_or_on_request(schedule):
    run(schedule, Step.CONNTRACK, Outcome(resume_at=3))
    assert (schedule.next_due(), due(schedule, 2.9), due(schedule, 3)) == (3, {}, {Step.CONNTRACK: CHANGES})
    schedule.request({Step.CONNTRACK: PATH})
    assert due(schedule) == {Step.CONNTRACK: PATH}


def test_nothing_lets_packets_in_before_the_rules_stand():
    schedule, openers = Schedule(Step), {Step.FORWARDING, Step.PEERS}
    schedule.record(Step.RULES, FAILURE, 0)
    assert not openers & due(schedule, 9).keys()
    assert Step.RULES not in schedule.done_once
    schedule.record(Step.RULES, Outcome(), 1)
    assert openers <= due(schedule, 1).keys()


def test_once_rules_have_stood_their_failure_holds_up_neither_peers_nor_forwarding(schedule):
    run(schedule, Step.RULES, FAILURE)
    schedule.request({Step.PEERS: CHANGES, Step.FORWARDING: CHANGES})
    assert due(schedule).keys() == {Step.PEERS, Step.FORWARDING}


def test_leftovers_and_conntrack_wait_without_spinning_while_the_rules_are_in_doubt(schedule):
    run(schedule, Step.RULES, FAILURE)
    assert (due(schedule), schedule.next_due()) == ({}, 0.05)
    schedule.record(Step.RULES, Outcome(), 1)
    # The write that seemed to fail may have committed.
    assert due(schedule, 1) == {Step.LEFTOVERS: KERNEL, Step.CONNTRACK: PATH}


CLAUSES = {
    "a new peer may need a flow": ((Step.PEERS, Result.WROTE), {Step.FLOWS: CHANGES}),
    "a new interface has neither routes nor peers": (
        (Step.LINK, Result.WROTE),
        {Step.ROUTES: KERNEL, Step.PEERS: KERNEL},
    ),
    "routes to nodes are checked after each reading": (
        (Step.ROUTES, Result.UNCHANGED),
        {Step.NODE_ROUTES: CHANGES},
    ),
    "before a new route connects took the wrong way": (
        (Step.ROUTES, Result.WROTE),
        {Step.NODE_ROUTES: CHANGES, Step.CONNTRACK: PATH},
    ),
    "failed routes may be half written": (
        (Step.ROUTES, Result.FAILED),
        {Step.NODE_ROUTES: CHANGES, Step.CONNTRACK: PATH},
    ),
    "touched rules are read": ((Step.DRIFT_CHECK, Result.TOUCHED), {Step.RULES: KERNEL}),
    "a small write gets a small sweep": ((Step.RULES, Result.WROTE), {Step.CONNTRACK: CHANGES}),
    "changed rules may be the work of another of us": (
        (Step.RULES, Result.REPLACED),
        {Step.LEFTOVERS: KERNEL, Step.CONNTRACK: KERNEL},
    ),
    "without a fixed rule connects left unmasqueraded": (
        (Step.RULES, Result.RESTORED),
        {Step.LEFTOVERS: KERNEL, Step.CONNTRACK: PATH, Step.STREAMS: KERNEL},
    ),
    "leftovers have translated connects": ((Step.LEFTOVERS, Result.WROTE), {Step.CONNTRACK: KERNEL}),
}


@pytest.mark.parametrize("clause", CLAUSES)
def test_what_follows_from_an_outcome(schedule, clause):
    (step, result), expected = CLAUSES[clause]
    run(schedule, step, Outcome(result))
    assert due(schedule) == expected


def test_nothing_follows_from_any_other_outcome():
    named = {cause for cause, _ in CLAUSES.values()} | {(Step.RULES, Result.FAILED)}
    for step, result in {(step, result) for step in Step for result in Result} - named:
        run(schedule := settle(Schedule(Step)), step, Outcome(result))
        assert due(schedule) == {}, (step, result)


def test_what_follows_runs_later_in_the_same_round_so_nothing_can_loop():
    position = list(Step).index
    for cause, steps in FOLLOWS.items():
        assert isinstance(cause, Trigger) or position(cause[0]) < min(map(position, steps)), cause


@pytest.mark.parametrize(
    ("trigger", "expected"),
    [
        (Trigger.NETWORK_CHANGED, {**NETWORK, Step.STREAMS: PATH}),
        (Trigger.RULES_COMMITTED, {Step.DRIFT_CHECK: CHANGES}),
        (Trigger.RESYNC, {**NETWORK, Step.DRIFT_CHECK: CHANGES, Step.PEERS: KERNEL, Step.STREAMS: KERNEL}),
        (Trigger.FULL_READ, {Step.RULES: KERNEL, Step.LEFTOVERS: KERNEL}),
    ],
)
def test_what_follows_from_a_trigger(schedule, trigger, expected):
    schedule.request(FOLLOWS[trigger])
    ran = {}
    for step in Step:
        if scope := schedule.scope_if_due(step, 0):
            ran[step] = scope
            schedule.record(step, Outcome(), 0)
    ran.pop(Step.NODE_ROUTES, None)  # it follows from the routes
    assert ran == expected
