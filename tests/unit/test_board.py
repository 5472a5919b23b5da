"""What a board's annotations mean. Whoever may write a board chooses all of their text."""

import json

from hypothesis import given
from hypothesis import strategies as st

from kubeletdnat.cluster.board import decode_board, merge
from kubeletdnat.cluster.member import Gateway, Member
from kubeletdnat.cluster.node import Announcement

# As version 0.2 posts it.
POSTED = {
    "lease.kubeletdnat.io/kubeletdnat-198-19-0-7": json.dumps(
        {
            "metadata": {
                "name": "kubeletdnat-198-19-0-7",
                "namespace": "ours",
                "labels": {"kubeletdnat.io/member": "true"},
                "creationTimestamp": "1999-01-01T00:00:00Z",
                "annotations": {"kubeletdnat.io/public-key": "key", "kubeletdnat.io/addresses": "198.19.0.7"},
            },
            "spec": {"holderIdentity": "pod", "leaseDurationSeconds": 300, "renewTime": "now"},
        }
    )
}
VALUES = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda inner: st.dictionaries(
        st.sampled_from(["metadata", "name", "namespace", "annotations", "spec", "renewTime"]), inner
    ),
)


def members(annotations, namespace="ours"):
    policy = {"metadata": {"name": "board", "annotations": annotations}, "spec": {"validations": []}}
    return decode_board(json.dumps(policy).encode(), namespace, Gateway)[1].members


def test_a_posted_lease_chooses_neither_its_kind_nor_its_age():
    name = "kubeletdnat-198-19-0-7"
    wanted = Gateway(name, "", Announcement("key"), ("198.19.0.7",), 300, holder="pod", posted="now")
    assert members(POSTED) == {name: wanted}


def test_a_lease_of_another_namespace_or_under_another_name_is_passed_over():
    assert members(POSTED, "theirs") == {}
    assert members(dict.fromkeys(["lease.kubeletdnat.io/other", "note"], *POSTED.values())) == {}


@given(VALUES.map(json.dumps) | st.text() | st.just("[" * 100_000))
def test_no_annotation_spoils_another(text):
    assert members(POSTED | {"lease.kubeletdnat.io/odd": text}) == members(POSTED)


def test_the_board_speaks_for_a_lease_with_the_same_key_and_takes_no_other():
    lease = Member("a", "old", Announcement("key"), version="7")
    ours = Member("a", "", Announcement("key", "192.0.2.1:1"), posted="now")
    assert merge({"a": lease}, {"a": ours})["a"] == Member(
        "a", "old", ours.announcement, version="7", posted="now"
    )
    assert merge({"a": lease}, {"a": Member("a", "", Announcement("other"), posted="now")}) == {"a": lease}


def test_a_lease_that_has_lost_its_key_does_not_hide_a_posting():
    ours = Member("a", announcement=Announcement("key"), posted="now")
    assert merge({"a": Member("a", version="7")}, {"a": ours})["a"].announcement == ours.announcement


@given(st.integers() | st.just(10**400))
def test_a_posted_time_to_live_is_one_that_a_lease_could_have(seconds):
    (found,) = members({key: text.replace("300", str(seconds)) for key, text in POSTED.items()}).values()
    assert 0 <= found.ttl < 2**31
