import codecs
import gzip
import json
import os
import random
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import yaml

from kubeletdnat.cluster.files import limits, read_nodes
from kubeletdnat.cluster.node import Announcement, Node, NodeAddress
from kubeletdnat.config.selector import Selector
from kubeletdnat.errors import InputError

FIXTURES = Path(__file__).parents[1] / "fixtures"
JSON = (FIXTURES / "kubectl-nodes.json").read_text("utf-8")
YAML = (FIXTURES / "kubectl-nodes.yaml").read_text("utf-8")
ODD_SHAPES = (FIXTURES / "odd-shapes.yaml").read_text("utf-8")
ITEMS = json.loads(JSON)["items"]
KINDLESS = [{key: item[key] for key in ("metadata", "spec", "status")} for item in ITEMS]
NODES = [
    Node(
        "worker-1",
        created="2026-01-01T00:00:00Z",
        ready=True,
        addresses=(NodeAddress("InternalIP", "10.1.1.11"), NodeAddress("ExternalIP", "192.0.2.101")),
        port=10250,
        pod_cidrs=("172.25.1.0/24",),
        announcement=Announcement(port="7838"),
    ),
    Node("worker-2", "2026-02-03T04:05:06Z", addresses=(NodeAddress("InternalIP", "10.1.1.12"),), port=10250),
]
POD = {"metadata": {"name": "p", "namespace": "default"}, "status": {"phase": "Running"}}
POD_LOGS = (
    "==== START logs for container a of pod b/c ====\nhello\n==== END logs for container a of pod b/c ====\n"
)

both_formats = pytest.mark.parametrize("sample", [JSON, YAML], ids=["json", "yaml"])
both_writers = pytest.mark.parametrize("dump", [json.dumps, yaml.safe_dump], ids=["json", "yaml"])


def read(content, selector=None):
    data = content.encode() if isinstance(content, str) else content
    with open(os.memfd_create("nodes"), "w+b") as file, mock.patch("sys.stdin", file):
        file.write(data)
        file.seek(0)
        return read_nodes("-", selector)


def refusal(content):
    with pytest.raises(InputError) as raised:
        read(content)
    message = str(raised.value)
    assert message.isprintable()
    return message.removeprefix("standard input: ")


def read_or_none(content, selector=None):
    try:
        return read(content, selector)
    except InputError as error:
        message = str(error)
    assert message.isprintable()
    return None


def listing(items, kind="List", **metadata):
    return {"apiVersion": "v1", "kind": kind, "metadata": metadata, "items": items}


class TestShapes:
    @pytest.mark.parametrize("name", ["kubectl-nodes.json", "kubectl-nodes.yaml"])
    def test_kubectl_output_is_read_from_a_path(self, name):
        assert read_nodes(str(FIXTURES / name)) == NODES

    @both_writers
    @pytest.mark.parametrize(
        "shape",
        [
            listing(KINDLESS, "NodeList"),
            ITEMS,
            KINDLESS,
            [listing(ITEMS[:1]), listing(ITEMS[1:])],
            listing([POD | {"kind": "Pod"}, *ITEMS]),
            listing([*ITEMS, {"apiVersion": "longhorn.io/v1beta2", "kind": "Node", **POD}]),
            listing(ITEMS + ITEMS),
            {"metadata": {"resourceVersion": "7"}, "items": KINDLESS},
            {"items": ITEMS},
        ],
        ids=[
            "NodeList",
            "array",
            "kindless",
            "lists",
            "with-pod",
            "with-longhorn",
            "each-twice",
            "list-without-kind",
            "only-items",
        ],
    )
    def test_each_shape_gives_the_same_nodes(self, dump, shape):
        assert read(dump(shape)) == NODES

    @both_writers
    def test_one_node_is_a_cluster(self, dump):
        assert read(dump(ITEMS[0])) == NODES[:1]

    @pytest.mark.parametrize("indent", [None, 2])
    @pytest.mark.parametrize("between", ["", "\n", "\n---\n", "\n\ufeff"])
    def test_json_documents_may_follow_one_another(self, indent, between):
        assert read(between.join(json.dumps(item, indent=indent) for item in ITEMS)) == NODES

    def test_empty_yaml_documents_are_passed_over(self):
        assert read(f"---\n# none\n---\n{yaml.safe_dump_all(ITEMS)}---\n") == NODES

    def test_yaml_may_open_with_a_bracket(self):
        assert read(yaml.safe_dump(listing(ITEMS), default_flow_style=True)) == NODES

    @both_writers
    @pytest.mark.parametrize("empty", [listing([]), listing([], "NodeList"), listing(None, "NodeList")])
    def test_an_explicit_empty_list_is_an_empty_cluster(self, dump, empty):
        assert read(dump(empty)) == []

    @pytest.mark.parametrize("ending", ["", "spec: {}\n", "status:\n", "status: {}\n", "status: null"])
    def test_the_last_node_may_have_no_status_yet(self, ending):
        new = "kind: Node\nmetadata:\n  name: new\n" + ending
        assert read(f"{yaml.safe_dump_all(ITEMS)}---\n{new}") == [*NODES, Node("new")]
        in_list = (
            yaml.safe_dump(listing(ITEMS), sort_keys=False) + "- " + new.replace("\n", "\n  ").rstrip(" ")
        )
        assert read(in_list) == [*NODES, Node("new")]

    @both_formats
    def test_one_malformed_node_does_not_fail_the_others(self, sample):
        first, second = read(sample.replace("10250", "[]", 1))
        assert "Port" in first.defect
        assert second == NODES[1]

    @both_formats
    def test_a_selector_picks_by_label(self, sample):
        assert read(sample, Selector.parse("pool=green")) == NODES[1:]
        assert read(sample, Selector.parse("pool=red")) == []

    def test_json_is_read_without_importing_yaml_or_the_client(self):
        script = (
            "import sys; from kubeletdnat.cluster.files import read_nodes; read_nodes('-');"
            "print(sorted({'yaml', 'kubernetes'} & set(sys.modules)))"
        )
        assert subprocess.check_output([sys.executable, "-c", script], input=JSON.encode()) == b"[]\n"

    def test_another_kinds_status_is_not_read(self):
        other = '{"kind": "Other", "metadata": {"name": "x"}, "status": {"n": 1e999}}'
        assert read('{"kind": "Node", "metadata": {"name": "a"}}' + other) == [Node("a")]


class TestWrongInput:
    @both_writers
    @pytest.mark.parametrize(
        ("content", "cause"),
        [
            (listing([POD], "PodList"), "has no Nodes, only PodList"),
            (listing([], "PodList"), "has no Nodes, only PodList"),
            (listing([POD | {"kind": "Pod"}]), "has no Nodes, only Pod"),
            ([POD], "item 1: has no `kind`"),
            ([{"metadata": {"name": "default"}, "status": {"phase": "Active"}}], "item 1: has no `kind`"),
            ({"kind": "Table", "rows": []}, "has no Nodes, only Table"),
            ([*ITEMS, {"kind": "Status", "status": "Failure"}], "item 3: is a Status"),
            (listing(ITEMS, **{"continue": "token"}), "only one page"),
            (listing([ITEMS[0], ITEMS[0] | {"spec": {}}]), "item 2: the Node worker-1 is here twice"),
            (listing([ITEMS[0] | {"metadata": {}}]), "item 1: the Node has no metadata.name"),
            (listing([ITEMS[0] | {"kind": "NODE"}, ITEMS[1]]), "item 1: the `kind` is misspelt"),
            (listing([ITEMS[0] | {"kind": "Nodes"}, ITEMS[1]]), "item 1: the `kind` is misspelt"),
            (listing([None, *ITEMS]), "item 1: is not a Kubernetes object"),
            (listing("text"), "$.items"),
            ({"kind": "List"}, "has no `items`"),
            ({}, "has no `kind`"),
            ({"items": []}, "may be a list of anything"),
            ({"items": [POD]}, "item 1: has no `kind`"),
            ([], "is empty"),
            (None, "is not a Kubernetes object"),
        ],
    )
    def test_what_is_not_a_node_list_is_never_an_empty_cluster(self, dump, content, cause):
        assert cause in refusal(dump(content))

    @pytest.mark.parametrize(
        ("content", "cause"),
        [
            ("", "is empty"),
            ("\ufeff\r\n# nothing\n", "is empty"),
            ("NAME   STATUS   ROLES\nw1   Ready   <none>\n", "-o json"),
            (f"```json\n{JSON}```\n", "Markdown fence"),
            (f"// nodes\n{JSON}", "comment"),
            ('{"kind": "List",\n "items": [],\n}', "line 3, column 1: bad JSON"),
            ("kind: List\nitems:\n\t- a\n", "line 3, column 1: bad YAML"),
            ("kind: \x1b[31mList\n", "line 1: has a character that YAML forbids"),
            ("? [a]\n: b\n", "a key is not text"),
            ("<<: text\n", "not a mapping"),
            ("kind: !%ED%A0%80 List\n", "bad YAML"),
            (JSON + POD_LOGS, "has pod logs"),
            (YAML + POD_LOGS, "has pod logs"),
            (YAML + YAML, "put a line `---` between joined files"),
            (gzip.compress(JSON.encode(), mtime=0), "compressed"),
            (JSON.encode() + JSON.encode("utf-16"), "mixed encodings"),
        ],
        ids=lambda value: ascii(value[:20]),
    )
    def test_a_refusal_names_its_cause(self, content, cause):
        assert cause in refusal(content)

    @pytest.mark.parametrize(
        "content",
        [
            "kind: Config\nusers:\n- user: {token: hunter2}\n",
            "kind: Secret\ndata: {password: hunter2}\n",
            "token: hunter2: x\n",
            "token: *hunter2\n",
            "token: !hunter2!x y\n",
            "hunter2: a\nhunter2: b\n",
            "kind: hunter2\n",
            '{"token": hunter2}',
            '{"items": "hunter2"}',
            "hunter2",
        ],
    )
    def test_a_refusal_never_quotes_a_secret(self, content):
        assert "hunter2" not in refusal(content)

    @pytest.mark.parametrize(("name", "cause"), [("absent", "No such file"), ("", "Is a directory")])
    def test_a_path_that_cannot_be_read_is_named(self, tmp_path, name, cause):
        with pytest.raises(InputError, match=f"{tmp_path / name}: cannot be read: {cause}"):
            read_nodes(str(tmp_path / name))


class TestEncodings:
    @both_formats
    @pytest.mark.parametrize("mark", ["", "\ufeff"])
    @pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
    @pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
    def test_every_unicode_form_and_line_end_reads_alike(self, sample, mark, encoding, line_end):
        assert read((mark + sample.replace("\n", line_end)).encode(encoding)) == NODES

    @both_formats
    @pytest.mark.parametrize(
        "save",
        [
            lambda sample: sample.replace("Zoë", "Zoë…").encode("cp1252"),
            lambda sample: sample.encode("cp437"),
            lambda sample: sample.replace("Zoë", "日本").encode().decode("latin-1").encode("utf-16"),
            lambda sample: sample.encode() + b"\x1a",
            lambda sample: sample.rstrip().encode(),
            lambda sample: sample.replace("  ", "\xa0\xa0").encode(),
            lambda sample: b"\n---\n".join([codecs.BOM_UTF8 + sample.encode()] * 2),
        ],
        ids=["cp1252", "cp437", "mojibake", "ctrl-z", "no-final-newline", "no-break-spaces", "joined-marks"],
    )
    def test_what_editors_and_shells_do_changes_nothing(self, sample, save):
        assert read(save(sample)) == NODES


class TestSpelling:
    @pytest.mark.parametrize(
        ("written", "rewritten"),
        [
            ('"True"', "true"),
            ("10250", '"10250"'),
            ("10250", "10250.0"),
            ("2026-01-01T00:00:00Z", "2026-01-01T02:00:00.25+02:00"),
            ("2026-01-01T00:00:00Z", "2026-01-01 00:00:00"),
        ],
    )
    @both_formats
    def test_a_value_that_a_tool_rewrote_means_the_same(self, sample, written, rewritten):
        assert read(sample.replace(written, rewritten)) == NODES

    def test_yaml_means_the_same_without_its_quotes(self):
        assert read(YAML.replace('""', "''").replace('"', "")) == NODES

    @pytest.mark.parametrize("word", ["123", "1e3", "0x10", "no", "2026-01-01", "2001:0:0:0:0:0:0:1"])
    def test_yaml_never_guesses_that_text_is_something_else(self, word):
        renamed = YAML.replace("worker-2", word).replace("10.1.1.12", word)
        node = read(renamed)[1]
        assert (node.name, node.addresses[0].address) == (word, word)

    def test_an_unquoted_label_is_selected_as_written(self):
        assert read(YAML.replace("blue", "1.10"), Selector.parse("pool=1.10")) == NODES[:1]

    @pytest.mark.parametrize(("written", "rewritten"), [("10250", "010250"), ("2026-01-01T", "01/02/2026 ")])
    def test_an_ambiguous_value_is_a_defect(self, written, rewritten):
        assert read(YAML.replace(written, rewritten))[0].defect

    def test_anchors_and_merge_keys_work(self):
        nodes = read(
            "- &a {metadata: {name: a}, status: {daemonEndpoints: {kubeletEndpoint: {Port: 1}}}}\n"
            "- {metadata: {name: b}, <<: [*a, {status: {}}]}\n"
        )
        assert nodes == [Node("a", port=1), Node("b", port=1)]


def readable_cuts(data):
    """What each prefix that is not refused reads as."""
    return {data[:end]: nodes for end in range(len(data)) if (nodes := read_or_none(data[:end])) is not None}


def with_status(nodes):
    """A last Node that is cut before its status is one that has none yet."""
    last = nodes[-1]
    return tuple(nodes if last.addresses or last.port or last.ready else nodes[:-1])


class TestCuts:
    @pytest.mark.parametrize(
        "data", [JSON.encode(), YAML.encode(), YAML.encode("utf-16")], ids=["json", "yaml", "utf-16"]
    )
    def test_kubectl_lists_cut_at_any_byte_are_refused_or_whole(self, data):
        assert {tuple(nodes) for nodes in readable_cuts(data).values()} == {tuple(NODES)}

    def test_one_node_from_the_api_cut_in_its_status_is_refused_or_whole(self):
        cuts = readable_cuts(yaml.safe_dump(ITEMS[0]).encode())
        assert {with_status(nodes) for nodes in cuts.values()} == {(), (NODES[0],)}

    @pytest.mark.parametrize(
        "content",
        [yaml.safe_dump_all(ITEMS), yaml.safe_dump(listing(ITEMS), sort_keys=False), yaml.safe_dump(ITEMS)],
        ids=["documents", "kind-first", "array"],
    )
    def test_other_yaml_from_the_api_can_lose_only_whole_nodes(self, content):
        cuts = readable_cuts(content.encode())
        assert {with_status(nodes) for nodes in cuts.values()} == {(), (NODES[0],), tuple(NODES)}

    def test_a_hand_written_list_is_read_only_if_cut_between_whole_entries(self):
        whole = read(ODD_SHAPES)
        cuts = readable_cuts(ODD_SHAPES.encode())
        assert cuts
        for prefix, nodes in cuts.items():
            *before, last = nodes
            full = whole[len(before)]
            assert before == whole[: len(before)]
            if len(with_status(nodes)) < len(nodes):
                continue
            assert (last.name, last.defect) == (full.name, "")
            assert last.addresses == full.addresses[: len(last.addresses)]
            assert last.port in (0, full.port)
            assert prefix.rstrip().endswith((b"}", b"]")) or prefix.rstrip().splitlines()[-1].startswith(b"#")

    @pytest.mark.parametrize(
        ("ending", "sign"),
        [
            ("status:\n  addresses:\n", "a value should follow"),
            ("status:\n  addresses:\n  - address: 10.1.0.1\n", "addresses is half there"),
            ("status:\n  addresses:\n  - address: 10.1.0.1\n    type: Intern", "value is half there"),
            ("status:\n  addresses:\n  - type: InternalIP\n    address: 10.1.", "value is half there"),
            ("status:\n  conditions:\n  - type: Ready\n", "conditions is half there"),
            (
                "  uid: b\n  resourceVersion: c\n"
                "status:\n  daemonEndpoints:\n    kubeletEndpoint:\n      Port: 102",
                "no whole daemonEndpoints",
            ),
        ],
    )
    def test_a_sign_of_a_cut_is_refused_unless_the_file_marks_its_end(self, ending, sign):
        content = "kind: Node\nmetadata:\n  name: a\n" + ending
        assert sign in refusal(content)
        assert [node.name for node in read(content + "\n...\n")] == ["a"]

    def test_a_hand_written_node_needs_no_final_newline(self):
        content = "kind: Node\nmetadata: {name: a}\nstatus:\n  daemonEndpoints:\n    kubeletEndpoint:\n"
        assert read(content + "      Port: 10250") == [Node("a", port=10250)]
        assert read(content + "      Port: 1025") == [Node("a", port=1025)]

    @pytest.mark.parametrize("ending", ["  labels:\n", "spec:\n", "status:", "status:\n  nodeInfo:\n"])
    def test_a_file_may_end_on_an_empty_field_that_decides_no_rule(self, ending):
        assert read("kind: Node\nmetadata:\n  name: a\n" + ending) == [Node("a")]

    def test_a_list_cut_before_its_first_item_is_no_empty_cluster(self):
        assert "a value should follow" in refusal("kind: List\nitems:\n")


def nested(levels, prefix=""):
    """A Node that is `levels` deep: JSON, or YAML when given a comment as its prefix."""
    inner = "[" * (levels - 1) + "]" * (levels - 1)
    return prefix + '{"kind": "Node", "metadata": {"name": "a"}, "x": ' + inner + "}"


class TestLimits:
    def test_a_file_past_the_size_limit_is_refused_unread(self, tmp_path):
        path = tmp_path / "sparse"
        with path.open("wb") as file:
            file.truncate(limits.MAX_BYTES + 1)
        with pytest.raises(InputError, match="larger than the limit of 2 GiB"):
            read_nodes(str(path))

    def test_an_endless_stream_is_refused_at_the_size_limit(self, monkeypatch):
        monkeypatch.setattr(limits, "MAX_BYTES", 2**22)
        with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as endless:
            monkeypatch.setattr("sys.stdin", endless.stdout)
            with pytest.raises(InputError, match="larger than the limit"):
                read_nodes("-")

    def test_a_device_of_zeros_is_refused_at_once(self):
        with pytest.raises(InputError, match="has a NUL byte"):
            read_nodes("/dev/zero")

    @pytest.mark.parametrize("prefix", ["", "# yaml\n"])
    def test_nesting_is_allowed_up_to_the_limit_exactly(self, prefix):
        assert read(nested(100, prefix)) == [Node("a")]
        assert refusal(nested(101, prefix)) == limits.TOO_DEEP
        assert limits.TOO_DEEP in refusal(nested(100_000, prefix))
        assert read(prefix + "[" * 98 + nested(2) + "]" * 98) == [Node("a")]
        assert limits.TOO_DEEP in refusal(prefix + "[" * 99 + nested(2) + "]" * 99)
        assert refusal(prefix + "[" * 200 + "]" * 200) == limits.TOO_DEEP

    def test_brackets_in_strings_do_not_count(self):
        rng = random.Random(1)
        for _ in range(200):
            noise = json.dumps(["".join(rng.choices('[]{}"\\a', k=rng.randint(0, 9))) for _ in range(4)])
            allowed, too_deep = (nested(n).replace('"x"', f'"y": {noise}, "x"') for n in (100, 101))
            assert read(allowed) == [Node("a")]
            assert limits.TOO_DEEP in refusal(too_deep)

    @pytest.mark.parametrize("level", ["[{}]", "{{<<: {{k: [{}]}}}}"], ids=["lists", "merges"])
    def test_an_alias_bomb_is_refused(self, level):
        lines = [f"a{n}: &a{n} " + level.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 30)]
        assert limits.TOO_MANY_ALIASES in refusal("\n".join(["a0: &a0 {k: v}", *lines]))

    def test_aliases_cannot_nest_past_the_limit(self):
        lines = [f"a{n}: &a{n} [*a{n - 1}]" for n in range(1, 200)]
        assert limits.TOO_DEEP in refusal("\n".join(["a0: &a0 x", *lines]))

    def test_an_alias_cannot_hold_itself(self):
        assert "no complete anchor" in refusal("items: &a [*a]\n")


SPLINTERS = [
    *(bytes([byte]) for byte in b"\0\t\n\r\x1a\x1b\x85\xff\"'\\[]{},:#|>?%!-"),
    *(b"\n---\n", b"\n...\n", b"&a ", b"*a", b"<<: ", b"!!null ", b"null", b"1e999", b"9" * 5000),
    *(b"\\ud800", b"\\u001b", b"\xef\xbb\xbf", b"items: ", b"[]", b"{}", b"- "),
]


def mutate_bytes(rng, data):
    for _ in range(rng.randint(1, 3)):
        start, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        insert = rng.choice([rng.choice(SPLINTERS), rng.randbytes(2), data[other : other + 40], b""])
        data = data[:start] + insert + data[start + rng.choice([0, 0, 1, 8, 60, len(data)]) :]
    return data


def mutate_values(rng, value):
    if rng.random() < 0.03:
        return rng.choice([None, True, -1, 1.5, 10**30, "", "\x1b", "Node", [], {}, [[]], [None], {"a": {}}])
    if isinstance(value, dict):
        kept = [(key, mutate_values(rng, inner)) for key, inner in value.items() if rng.random() > 0.03]
        return dict(rng.sample(kept, len(kept)))
    return [mutate_values(rng, inner) for inner in value] if isinstance(value, list) else value


@pytest.mark.parametrize("seed", range(3))
class TestFuzzing:
    """`read_or_none` lets any exception but InputError through, and checks that a refusal is one line."""

    def test_damaged_bytes_give_nodes_or_a_refusal(self, seed):
        rng = random.Random(seed)
        samples = [JSON, YAML, yaml.safe_dump_all(ITEMS), yaml.safe_dump(ITEMS, default_flow_style=True)]
        originals = [sample.encode() for sample in samples] + [YAML.encode("utf-16"), b""]
        results = [read_or_none(mutate_bytes(rng, rng.choice(originals))) for _ in range(1000)]
        assert [] not in results
        assert None in results
        assert NODES in results

    def test_damaged_values_give_nodes_or_a_refusal(self, seed):
        rng = random.Random(seed)
        outcomes = set()
        for _ in range(200):
            value = mutate_values(rng, rng.choice([listing(ITEMS), KINDLESS, ITEMS[0]]))
            for content in json.dumps(value), yaml.dump(value, Dumper=yaml.CSafeDumper, sort_keys=False):
                outcomes.add(read_or_none(content, Selector.parse("pool")) is None)
        assert outcomes == {True, False}
