import pytest

from kubeletdnat.cluster.member import Gateway, Member, Report
from kubeletdnat.cluster.node import Announcement
from kubeletdnat.wireguard.readiness import Readiness


def member(name, *hears, settings="some", gateway=""):
    kind = Gateway if name.startswith("g") else Member
    return kind(
        name, announcement=Announcement(name), report=Report(gateway=gateway, hears=hears), settings=settings
    )


def questions_until_ready(own, hears, answering, silent=(), answers_for=100):
    """None if it never is."""
    readiness, members = Readiness(own, is_gateway=own.startswith("g")), [member(own), *answering, *silent]
    has_peers = any(each.name[0] != own[0] for each in members)
    readiness.review(members, set(hears), has_peers=has_peers)
    for question in range(100):
        if readiness.is_ready:
            return question
        readiness.asked(members, set(hears))
        for each in answering if question < answers_for else ():
            readiness.hear(each)
    return None


@pytest.mark.parametrize(
    ("own", "hears", "answering", "silent", "questions"),
    [
        pytest.param("r", [], [], [], 0, id="alone"),
        pytest.param("r", [], [member("r0")], [], 0, id="no gateway"),
        pytest.param("r", [], [member("g0")], [], 0, id="no other replica"),
        pytest.param("r", ["g0"], [member("r0", "g0"), member("g0", "r0")], [], 0, id="has a tunnel"),
        pytest.param("r", [], [], [member("r0", "g0"), member("g0", "r0")], 4, id="the others are dead"),
        pytest.param("r", [], [member("r0"), member("g0", "r")], [], 4, id="nobody else has one"),
        pytest.param("r", [], [member("r0", "g0")], [member("g0")], None, id="a replica has one"),
        pytest.param("r", [], [member("g0", "r0")], [member("r0")], None, id="a gateway says so"),
        pytest.param("g", [], [member("r0", "g0"), member("g0", "r0")], [], None, id="finds nobody"),
        pytest.param("g", ["r0"], [member("g0", "r0", "r1")], [member("r0"), member("r1")], None, id="some"),
        pytest.param(
            "g", ["r0"], [member("g0", "r0")], [member("r0"), member("r1", "g0")], 4, id="all alive"
        ),
        pytest.param(
            "g", [], [], [member("r0", settings="", gateway="g0"), member("g0")], None, id="released"
        ),
    ],
)
def test_a_new_member_waits_only_while_others_have_what_it_lacks(own, hears, answering, silent, questions):
    assert questions_until_ready(own, hears, answering, silent) == questions


def test_once_somebody_has_answered_it_takes_a_longer_silence():
    assert questions_until_ready("r", [], [member("r0", "g0")], [member("g0")], answers_for=1) == 12
