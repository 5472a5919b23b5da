"""What we say of a webhook when we may not read the labels that it selects by."""

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from kubeletdnat.cluster.webhooks import Labels, Match, Webhook, Write

WORDS = st.sampled_from("abc")
LABELS = st.dictionaries(WORDS, WORDS)
OPERATORS = st.sampled_from(["In", "NotIn", "Exists", "DoesNotExist"])
REQUIREMENTS = st.fixed_dictionaries({"key": WORDS, "operator": OPERATORS, "values": st.lists(WORDS)})
EVERYTHING = dict.fromkeys(("operations", "apiGroups", "apiVersions", "resources"), ("*",))


@given(st.lists(REQUIREMENTS, max_size=3), LABELS, LABELS)
def test_a_verdict_on_some_labels_holds_whatever_the_others_are(requirements, known, hidden):
    shape = {"rules": [EVERYTHING], "namespaceSelector": {"matchExpressions": requirements}}
    webhook = msgspec.convert(shape, Webhook)
    truth, guess = (
        webhook.judges(Write("CREATE", "", "pods", labels))
        for labels in (Labels(hidden | known), Labels(known, is_complete=False))
    )
    assert truth != Match.POSSIBLE
    assert guess in (truth, Match.POSSIBLE)
    if all(each["key"] in known for each in requirements):
        assert guess == truth
