"""Kubeconfigs in many forms. A form says nothing of its outcome, except where we differ from kubectl."""

import base64
import copy
import json
import re
from dataclasses import dataclass, field
from functools import partial

import yaml

V1, BETA = "client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1"
USER, CLUSTER, CONTEXT = "users.0.user", "clusters.0.cluster", "contexts.0.context"
EXEC, UNUSED = f"{USER}.exec", "users.1.user"
ABSENT = object()

# The rows of "Differences from kubectl" in kubeletdnat/cluster/README.md.
UNREAD = "A wrong value in a field that is not used"
HEADER = "A wrong `apiVersion` or `kind`"
TWICE = "A name twice in one list"
HOLLOW = "A name with no entry under it"
SCALAR = "An unquoted `y`, `n`, `1e3`, `0o17` or `08`"
SPARE = "Settings that exclude each other"
INCOMPLETE = "An incomplete setting"
SPACE = "White space in a token or in base64"
SYNTAX = "UTF-32, or an unknown YAML directive"
MERGE = "A key before a `<<` that has it too"
SCHEME = "A `server` with no scheme"
BLANK = "An empty group or extra value to impersonate"
BYTES = "A `-data` field as a list of numbers"
REFUSED = {BYTES}


def bare(text):
    """YAML to be written as it stands."""
    return f"BARE{text.encode().hex()}"


def block(document, **style):
    text = yaml.safe_dump(document, **{"width": 10_000, "sort_keys": False} | style)
    return re.sub(r"BARE([0-9a-f]*)", lambda found: bytes.fromhex(found[1]).decode(), text)


def edited(document, edits):
    document = copy.deepcopy(document)
    for path, value in edits.items():
        *parents, last = (int(step) if step.isdigit() else step for step in path.split("."))
        place = document
        for step in parents:
            place = place[step]
        if value is ABSENT:
            del place[last]
        elif isinstance(place, list):
            place[last : last + 1] = [copy.deepcopy(value)]
        else:
            place[last] = copy.deepcopy(value)
    return document


@dataclass
class Form:
    name: str
    files: list = field(repr=False)
    difference: str = ""


# What tools and people do to the text, without changing what it means.
REWRITES = {
    "a second document": lambda text: text + "---\ncurrent-context: other\n",
    "a broken second document": lambda text: text + "---\n: ] [\n",
    "an empty second document": lambda text: text + "---\n",
    "document markers": lambda text: f"---\n{text}...\n",
    "a YAML directive": lambda text: f"%YAML 1.1\n---\n{text}",
    "comments": lambda text: "# Zoë's\n" + text.replace("\n", " # x\n"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "no last line end": str.rstrip,
    "tabs at line ends": lambda text: text.replace("\n", "\t\n"),
    "tabs after colons": lambda text: text.replace(": ", ":\t"),
    "indented": lambda text: "  " + text.replace("\n", "\n  "),
    "a key twice": lambda text: "current-context: other\nusers: []\n" + text,
    "an anchor twice": lambda text: "x: &a 1\nz: &a 2\n" + text,
    "keys that are not text": lambda text: "1: a\ntrue: b\n1.5: c\n2001-01-01: d\n=: e\n" + text,
    "UTF-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16, big end first": lambda text: f"\ufeff{text}".encode("utf-16-be"),
}
DAMAGE = {
    "an empty first document": lambda text: f"---\n---\n{text}",
    "the key again, later": lambda text: text + "current-context: other\n",
    "joined to itself": lambda text: text + text,
    "indented with tabs": lambda text: text.replace("  ", "\t"),
    "Windows-1252": lambda text: f"# Zoë\n{text}".encode("cp1252"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-le"),
    "Ctrl-Z": lambda text: text + "\x1a",
    "a fence": lambda text: f"```\n{text}```\n",
    "an alias of nothing": lambda text: text + "x: *a\n",
    "a list as a key": lambda text: text + "[a]: b\n",
    "in base64": lambda text: base64.b64encode(text.encode()),
    "cut in half": lambda text: text[: len(text) // 2],
    "empty": lambda text: "",
    "a list": lambda text: "- a\n",
}
SCALARS = [
    *("2024-01-01", "2024-01-01T10:00:00Z", "2024-01-01 10:00:00", "2024-13-45", "1:30", "1:30.5", "=", "<<"),
    *("12", "012", "0x1f", "0b11", "1_000", "-1", "1.5", ".5", "1.", "1.0e+3", "1.2.3", "0x_", "0xg"),
    *("yes", "No", "on", "OFF", "true", "tRue", "~", "null", "NULL", "nUll", "", "''", "[]", "{}"),
    *("!!str 12", "!local x", "!local [x]", "!!binary eA==", "!!int x", '"\\x41"', "a#b", "Zoë", "@a"),
]
GO_ONLY_SCALARS = ["y", "N", "1e3", "0o17", "08", "-.5"]


class Forms:
    """`admin` may impersonate, and `tokens` belong to two other users."""

    def __init__(self, api, admin, tokens):
        self.url, self.authority, self.admin = api.url, api.authority.certificate, admin
        self.token, self.other = tokens
        self.token_file = api.directory / "other.token"
        self.token_file.write_text(self.other + "\n")
        self.certificate = {
            "client-certificate-data": _base64(admin.certificate),
            "client-key-data": _base64(admin.key),
        }
        cluster = {"server": api.url, "certificate-authority-data": _base64(self.authority)}
        self.plain = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [
                {"name": "me", "user": {"token": self.token}},
                {"name": "other", "user": {"token": self.other}},
            ],
            "contexts": [
                {"name": "lab", "context": {"cluster": "lab", "user": "me"}},
                {"name": "other", "context": {"cluster": "lab", "user": "other"}},
            ],
            "current-context": "lab",
        }

    def form(self, edits, difference="", base=None):
        return Form(_describe(edits), [block(edited(edited(self.plain, base or {}), edits))], difference)

    def answer(self, **status):
        return {"apiVersion": V1, "kind": "ExecCredential", "status": status or {"token": self.token}}

    def plugin(self, output=None):
        output = json.dumps(self.answer()) if output is None else output
        command = {"command": "sh", "args": ["-c", 'printf %s "$OUTPUT"'], "interactiveMode": "Never"}
        return {"exec": {"apiVersion": V1, **command, "env": [{"name": "OUTPUT", "value": output}]}}

    def harmless(self):
        """Edits of what is not in use."""
        broken_users = [
            *({"exec": value} for value in ({}, None, {"command": None}, {"apiVersion": "v0"})),
            *({"exec": {"env": [entry]}} for entry in (None, {}, {"name": "A", "value": None})),
            {"exec": {"args": [None, bare("2024-01-01")]}},
            *({"auth-provider": value} for value in ({}, {"name": "gcp", "config": None})),
            {"auth-provider": {"name": "gcp", "config": {"expiry": bare("2024-01-01T10:00:00Z")}}},
            {"tokenFile": "absent", "client-key": "absent", "username": "a", "token": "b"},
            {"as-groups": [None], "as-user-extra": {"a": None, "b": [None], 1: []}},
            None,
        ]
        extensions = [None, {"name": "b"}, {"name": "a", "extension": {"at": bare("2024-13-45"), 1: 2}}]
        return [
            *({UNUSED: user} for user in broken_users),
            *(
                {f"{section}.9": entry}
                for section in ("clusters", "users", "contexts")
                for entry in (None, {})
            ),
            {"clusters.9": {"name": "x", "cluster": {"server": ":", "proxy-url": ":"}, "user": 1}},
            {"users.9": {"name": "x", "cluster": 1, "context": []}},
            {"contexts.9": {"name": "x", "context": {"cluster": "absent", "user": None}}},
            *({f"{place}.unknown": {"a": [1, bare("!local x")]}} for place in (USER, CLUSTER, CONTEXT)),
            *({f"{place}.extensions": extensions} for place in (USER, CLUSTER, CONTEXT)),
            *({key: value} for key in ("apiVersion", "kind") for value in (ABSENT, None, "")),
            *({"preferences": value} for value in (None, {}, {"colors": True})),
            {f"{CLUSTER}.disable-compression": True, f"{CONTEXT}.namespace": "x"},
            {f"{USER}.Token": self.other, "Current-Context": "other"},
        ]

    def unused(self):
        yield from map(self.form, self.harmless())
        for edits in (
            {"preferences": 1},
            {f"{CONTEXT}.namespace": 1},
            {f"{UNUSED}.client-key-data": "not base64"},
            {"unknown": bare(".inf")},
        ):
            yield self.form(edits, UNREAD)
        for edits in {UNUSED: "text"}, {f"{UNUSED}.exec": []}, {f"{UNUSED}.token": 1}, {"users.1": 1}:
            yield self.form(edits)

    def scalars(self):
        for scalar in SCALARS + GO_ONLY_SCALARS:
            difference = SCALAR if scalar in GO_ONLY_SCALARS else ""
            yield self.form({f"{USER}.as": bare(scalar)}, difference, {USER: self.certificate})
        for scalar in "true", "yes", "On", "y", "Y", "n", "false", "1", "'true'", "~":
            unchecked = {f"{CLUSTER}.certificate-authority-data": ABSENT}
            yield self.form({f"{CLUSTER}.insecure-skip-tls-verify": bare(scalar)}, base=unchecked)
        for scalar in "2024-01-01", "1:30", "12", "no", "", "''":
            yield self.form({"users.0.name": bare(scalar), f"{CONTEXT}.user": bare(scalar)})
            yield self.form({"contexts.0.name": bare(scalar), "current-context": bare(scalar)})

    def structure(self):
        for path in (
            *("clusters", "clusters.0.name", CLUSTER, f"{CLUSTER}.server", "users", "users.0.name", USER),
            *("contexts", CONTEXT, f"{CONTEXT}.cluster", f"{CONTEXT}.user", "current-context"),
        ):
            yield self.form({path: None})
        for edits in (
            {"current-context": "other"},
            {"current-context": "Lab"},
            {"current-context": ABSENT, "Current-Context": "lab"},
            {USER: {"Token": self.token}},
            {USER: {"token-file": str(self.token_file)}},
            {f"{CONTEXT}.user": "absent"},
            {f"{CONTEXT}.user": ABSENT, "users.1.name": ABSENT},
            {"users": {"me": {"token": self.token}}},
            {USER: bare(f"{{<<: {{token: {self.other}}}}}")},
            {USER: bare(f"{{<<: [{{token: {self.other}}}, {{token: {self.token}}}]}}")},
            {USER: bare(f"{{<<: {{token: {self.other}}}, token: {self.token}}}")},
            {USER: bare(f"{{token: {self.other}, token: {self.token}}}")},
        ):
            yield self.form(edits)
        yield self.form({USER: bare(f"{{token: {self.token}, <<: {{token: {self.other}}}}}")}, MERGE)
        for edits in {"apiVersion": "v2"}, {"apiVersion": 1}, {"kind": "config"}, {"kind": "Pod"}:
            yield self.form(edits, HEADER)
        for section in "clusters", "users", "contexts":
            yield self.form({f"{section}.9": self.plain[section][0]}, TWICE)

    def clusters(self):
        address, data = self.url.removeprefix("https://"), f"{CLUSTER}.certificate-authority-data"
        yield self.form({f"{CLUSTER}.server": address}, SCHEME)
        for server in f"{self.url}/", f"HTTPS://{address}", f"http://{address}", f" {self.url}":
            yield self.form({f"{CLUSTER}.server": server})
        for name in "kubernetes", "other", "":
            yield self.form({f"{CLUSTER}.tls-server-name": name})
        pem = self.authority.read_bytes()
        encoded = base64.b64encode(pem).decode()
        for value in ABSENT, pem.decode(), encoded[:-1], "eA==", base64.encodebytes(pem).decode():
            yield self.form({data: value})
        for content in pem + pem, b"text\n" + pem, pem.replace(b"\n", b"\r\n"):
            yield self.form({data: base64.b64encode(content).decode()})
        for path in str(self.authority), "absent":
            yield self.form({data: "", f"{CLUSTER}.certificate-authority": path})
        yield self.form({f"{CLUSTER}.insecure-skip-tls-verify": True})
        yield self.form({f"{CLUSTER}.proxy-url": "ftp://127.0.0.1"})
        yield self.form({f"{CLUSTER}.certificate-authority": str(self.authority)}, SPARE)
        yield self.form({data: f"{encoded[:8]} {encoded[8:]}"}, SPACE)
        yield self.form({data: list(pem)}, BYTES)

    def users(self):
        token, file, certificate = (
            {"token": self.token},
            {"tokenFile": str(self.token_file)},
            self.certificate,
        )
        paths = {"client-certificate": str(self.admin.certificate), "client-key": str(self.admin.key)}
        plugin = self.plugin(json.dumps(self.answer(token=self.other)))
        for user in (
            *(file, paths, certificate, plugin, token | file, token | certificate, token | plugin),
            *(certificate | plugin, {"tokenFile": "absent"}, token | {"tokenFile": "absent"}),
            *(token | {"tokenFile": "/dev/null"}, token | {"tokenFile": "."}, {"tokenFile": "/dev/null"}),
            *({"token": "wrong"}, {"token": self.token + " "}, {"token": "", "username": ""} | plugin),
            {"username": "a", "password": "b"},
            token | {"client-key": "absent"},
            token | {"client-certificate": paths["client-certificate"]},
            {"client-certificate": paths["client-certificate"], "client-key-data": _base64(self.admin.key)},
            certificate | {"as": "a", "as-uid": "1", "as-groups": ["b", "c"]},
            certificate | {"as": "a", "as-user-extra": {"b/c": ["d", "e"], "f": None}},
            certificate | {"as-groups": ["b"]},
            token | {"as": "a"},
            {"auth-provider": {"name": "gcp"}},
        ):
            yield self.form({USER: user})
        for user in token | {"username": "a", "password": "b"}, certificate | paths:
            yield self.form({USER: user}, SPARE)
        yield self.form({USER: {"token": self.token + "\n"}}, SPACE)
        for blank in {"as-groups": ["", None]}, {"as-user-extra": {"b": [""]}}:
            yield self.form({USER: certificate | {"as": "a"} | blank}, BLANK)
        yield self.form({USER: token | {"exec": {}}}, INCOMPLETE)
        oidc = {"id-token": self.token, "idp-issuer-url": self.url, "client-id": "a"}
        yield self.form({USER: {"auth-provider": {"name": "oidc", "config": oidc}}})
        yield self.form(
            {USER: {"auth-provider": {"name": "oidc", "config": {"id-token": self.token}}}}, INCOMPLETE
        )

    def plugins(self):
        form = partial(self.form, base={USER: self.plugin()})
        for entry in {"name": "A"}, {"name": "A", "value": None}, {"name": "A", "value": 1}, {}, None:
            yield form({f"{EXEC}.env.1": entry})
        yield form({f"{EXEC}.env.1": {"name": "OUTPUT", "value": json.dumps(self.answer(token=self.other))}})
        for key, values in {
            "command": ["/bin/sh", "./sh", "absent", "", ABSENT],
            "apiVersion": [BETA, "client.authentication.k8s.io/v1alpha1", ABSENT],
            "args.2": [None, 1, bare("2024-01-01")],
            "args.1": ['printf %s "$OUTPUT"; exit 1', 'echo note >&2; echo "$OUTPUT"'],
            "interactiveMode": ["IfAvailable"],
            "provideClusterInfo": [True, None, "yes"],
        }.items():
            yield from (form({f"{EXEC}.{key}": value}) for value in values)
        for mode in ABSENT, "never", "Always":
            yield form({f"{EXEC}.interactiveMode": mode}, INCOMPLETE)
        beta = self.plugin(json.dumps(self.answer() | {"apiVersion": BETA}))
        yield self.form({f"{EXEC}.apiVersion": BETA, f"{EXEC}.interactiveMode": ABSENT}, base={USER: beta})

    def answers(self):
        pair = {
            "clientCertificateData": self.admin.certificate.read_text(),
            "clientKeyData": self.admin.key.read_text(),
        }
        expiry = "status.expirationTimestamp"
        times = "2999-01-01T00:00:00Z", "2001-01-01T00:00:00.5+02:00", "2999-01-01", "", None, 1
        for edits, difference in [
            *(({expiry: time}, "") for time in times),
            *(({"status": status}, "") for status in (pair, pair | {"token": self.token}, {}, None)),
            *(({"apiVersion": version}, "") for version in (ABSENT, "", BETA)),
            ({"kind": ABSENT}, ""),
            ({"spec": {}, "unknown": 1}, ""),
            ({"status": {"Token": self.token}}, ""),
            ({"status.clientKeyData": pair["clientKeyData"]}, ""),
            ({"status.clientKeyData": None}, ""),
            ({"kind": "Other"}, HEADER),
            ({"spec": 1}, UNREAD),
        ]:
            for dump in json.dumps, block:
                output = dump(edited(self.answer(), edits))
                name = f"{dump.__name__}: {_describe(edits)}"
                yield Form(name, self.form({USER: self.plugin(output)}).files, difference)
        as_json, as_yaml = json.dumps(self.answer()), block(self.answer())
        for name, output in {
            "a bare time": block(edited(self.answer(), {expiry: bare(times[0])})),
            "two YAML answers": f"{as_yaml}---\n{block(self.answer(token=self.other))}",
            "two JSON answers": as_json * 2,
            "text after JSON": f"{as_json}\ndone",
            "text before JSON": f"hello\n{as_json}",
            "a mark before JSON": f"\ufeff{as_json}",
            "flow style": block(self.answer(), default_flow_style=True),
            "only the token": self.token,
            "nothing": "",
        }.items():
            yield Form(name, self.form({USER: self.plugin(output)}).files)

    def spellings(self):
        text, as_json = block(self.plain), json.dumps(self.plain, indent="\t")
        yield from (Form(name, [rewrite(text)]) for name, rewrite in (REWRITES | DAMAGE).items())
        for name, content in {
            "JSON": as_json,
            "JSON with a mark": as_json.encode("utf-8-sig"),
            "JSON in UTF-16": as_json.encode("utf-16"),
            "JSON with a last comma": as_json[:-2] + ",}",
            "JSON with a comment": f"# x\n{as_json}",
            "JSON twice": f"{as_json}\n{as_json}",
            "JSON cut short": as_json[:-1],
            "flow style": block(self.plain, default_flow_style=True),
            "canonical": block(self.plain, canonical=True),
        }.items():
            yield Form(name, [content])
        yield Form("JSON in UTF-32", [as_json.encode("utf-32")], SYNTAX)
        yield Form("an unknown directive", [f"%OTHER\n---\n{text}"], SYNTAX)
        yield Form("a key with no space", [text + "x: {key:}\n"])

    def merges(self):
        plain, other = self.plain, {"users": [{"name": "me", "user": {"token": self.other}}]}
        for name, documents in {
            "a section in each": [{key: value} for key, value in plain.items()],
            "another user first": [other, plain],
            "another user last": [plain, other],
            "another context first": [{"current-context": "other"}, plain],
            "an empty context first": [{"current-context": ""}, plain],
            "an empty user first": [{"users": [{"name": "me", "user": {}}]}, plain],
            "half a cluster first": [{"clusters": [{"name": "lab", "cluster": {"server": self.url}}]}, plain],
            "null first": [None, plain],
            "a broken file last": [plain, {"users": 1}],
        }.items():
            yield Form(name, [*map(block, documents)])
        yield Form("an empty file first", ["", block(plain)])
        yield Form("a bare name first", [block({"users": [{"name": "me"}]}), block(plain)], HOLLOW)

    def mixtures(self, rng, count):
        """A random user, with random edits, dealt out to files that are each written in their own way."""
        users = [{"token": self.token}, self.certificate, self.plugin(block(self.answer()))]
        for _ in range(count):
            document = edited(self.plain, {USER: rng.choice(users)})
            edits = {}
            for edit in rng.sample(self.harmless(), 4):
                edits |= edit
            parts = [{} for _ in range(rng.randint(1, 3))]
            for key, value in edited(document, edits).items():
                rng.choice(parts)[key] = value
            ways = rng.sample(sorted(REWRITES.keys() - {"a key twice"}), len(parts))
            files = [REWRITES[way](block(part | {"x": 1})) for way, part in zip(ways, parts, strict=True)]
            yield Form(f"{ways}: {_describe(edits)}", files)


def _base64(path):
    return base64.b64encode(path.read_bytes()).decode()


def _describe(edits):
    return ", ".join(f"{path}={_show(value)}" for path, value in edits.items())


def _show(value):
    if value is ABSENT:
        return "(absent)"
    return re.sub(r"[\w+/.=-]{60,}", "...", block([value], default_flow_style=True).strip()[1:-1])[:200]
