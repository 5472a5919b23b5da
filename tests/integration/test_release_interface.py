"""All that the release offers a program is still there. Each test asks the release what that is."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.integration.files import from_file
from tests.lab import ACCESS_V4, find, manifests, node, release
from tests.lab.release import NEW, OLD, VERSIONS

# One of each kind that a flag takes. A flag's choices come from its help.
VALUES = ["0", "1400", "1m30s", "10.1.1.0/24", "fd00:9::/64", "10.1.1.11:10250"]
NONSENSE = "?! ?!"
SIGNS_OF_LIFE = ["--probe-period", "1s", "--log-debug"]


def run_many(host, version, calls, program="kubeletdnat"):
    """The exit status, stdout and stderr of each `(arguments, environment)`."""
    script = Path(__file__).with_name("many_runs.py")
    entry_point = release.scripts(version) / program
    return json.loads(
        host.run(sys.executable, script, entry_point, input=json.dumps(calls), timeout=200).stdout
    )


def flags_by_command(host, version):
    """For each command, each spelling of a flag, with its placeholder and its help."""
    ((_, text, _),) = run_many(host, version, [(["--help"], {})])
    commands = re.findall(r"^    (\w+)", text.partition("commands:")[2].partition("examples:")[0], re.M)
    helps = run_many(host, version, [([command, "--help"], {"COLUMNS": "1000"}) for command in commands])
    found = {command: {} for command in commands}
    for command, (_, text, _) in zip(commands, helps, strict=True):
        for usage, meaning in re.findall(r"^  (-.*?)\s{2,}(.*)", text, re.M):
            for spelling in usage.split(", "):
                found[command][spelling.split()[0]] = (usage.rpartition(", ")[2].partition(" ")[2], meaning)
    return found


def leaves(value, path=""):
    """Each key of a JSON document, as a path, and each plain value with its path."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}", None
            yield from leaves(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from leaves(inner, f"{path}[]")
    elif value is not None:
        yield path, value


def test_both_entry_points_are_there_with_each_command_and_its_flags(host):
    assert release.entry_points(release.tree(OLD)).keys() <= release.entry_points(release.tree(NEW)).keys()
    old, new = (
        {
            (command, flag, bool(placeholder))
            for command in found
            for flag, (placeholder, _) in found[command].items()
        }
        for found in (flags_by_command(host, version) for version in VERSIONS)
    )
    assert {("plan", "-o", True), ("cleanup", "--no-routes", False)} <= old
    assert old - new == set()


def test_each_flag_and_its_variable_take_the_same_values_to_the_same_effect(host):
    nodes = [node("one", ["10.1.1.11", "2001:db8::11"], "192.0.2.11"), node("clashing", "10.2.1.11", port=0)]
    usual = {"KUBELETDNAT_NODE_ACCESS_NETWORK": ACCESS_V4, "KUBELETDNAT_NODES": from_file(host, *nodes)[-1]}
    usual["KUBELETDNAT_FORMAT"] = "json"
    calls = []
    for flag, (placeholder, meaning) in flags_by_command(host, OLD)["render"].items():
        if flag in ("-h", "--help"):
            continue
        choices = re.findall(r"[\w-]+(?=,| or )|(?<= or )[\w-]+", meaning) if placeholder else []
        variable = "KUBELETDNAT" + flag[1:].replace("-", "_").upper()
        for value in dict.fromkeys([*VALUES, *choices, NONSENSE]):
            calls += [(["render", f"{flag}={value}"], usual), (["render"], usual | {variable: value})]

    # More may be accepted now, but nonsense must still be noticed, which shows that each is read.
    results = zip(calls, run_many(host, OLD, calls), strict=True)
    promised = [(call, result) for call, result in results if result[0] == 0 or NONSENSE in str(call)]
    assert {status for _, (status, _, _) in promised} == {0, 2}
    now = run_many(host, NEW, [call for call, _ in promised])
    for (call, (old_status, old_text, _)), (status, text, errors) in zip(promised, now, strict=True):
        assert status == old_status, (call, errors)
        if old_text.startswith("{"):
            lost = set(leaves(json.loads(old_text))) - set(leaves(json.loads(text)))
            if re.search("remote.network", str(call), re.IGNORECASE):
                # A corrected result: the loser of a clash has no problem if a remote network carries it.
                lost = {leaf for leaf in lost if not leaf[0].startswith(".nodes[].problems[]")}
            assert lost == set(), call


def test_the_controller_takes_each_flag_in_the_syntax_of_go(host):
    # Its help does not list those that it ignores.
    ignored = [
        *("pprof-listen-address", "v", "vmodule", "stderrthreshold", "log_backtrace_at", "log_dir"),
        *("log_file", "log_file_max_size", "log-flush-frequency", "logtostderr", "alsologtostderr"),
        *("add_dir_header", "one_output", "skip_headers", "skip_log_headers"),
    ]
    names = [*ignored, *(flag.lstrip("-") for flag in flags_by_command(host, OLD)["run"])]
    calls = [
        ([f"{dashes}{name}=1", "-version"], {}) for name in [*names, "unheard-of"] for dashes in ("-", "--")
    ]
    old, new = ([run[0] for run in run_many(host, one, calls, "kubeletdnat-controller")] for one in VERSIONS)
    assert old == [0, 0] * len(names) + [2, 2]
    assert new == old


def test_failures_end_with_the_same_exit_status(host, api):
    usual = {"KUBELETDNAT_NODE_ACCESS_NETWORK": ACCESS_V4, "KUBELETDNAT_KUBECONFIG": str(api.kubeconfig())}
    faults = [
        {},
        {"KUBELETDNAT_NODE_ACCESS_NETWORK": ""},
        {"KUBELETDNAT_NODES": "missing"},
        {"KUBELETDNAT_KUBECONFIG": "missing"},
        {"KUBELETDNAT_CONTEXT": "missing"},
        {"KUBELETDNAT_MASTER": "https://127.0.0.1:1"},
    ]
    commands = [command for command in flags_by_command(host, OLD) if command != "run"]
    calls = [([command, "--timeout=0"], usual | fault) for fault in faults for command in commands]
    calls += [(arguments, {}) for arguments in ([], ["unheard-of"], ["run"], ["--version"])]
    old, new = (
        {str(call): run[0] for call, run in zip(calls, run_many(host, version, calls), strict=True)}
        for version in VERSIONS
    )
    assert set(old.values()) == {0, 1, 2}
    assert new == old


def reports(host, flags):
    """The exit status of each command that prints JSON, its keys and their types, and the doctor's steps."""
    commands = ["render --format json", "plan --exit-code -o json", "status -o json", "doctor -o json"]
    calls = [([*command.split(), *map(str, flags)], {}) for command in commands]
    found = set()
    for command, (status, text, _) in zip(commands, run_many(host, host.version, calls), strict=True):
        found.add((command, "exits", status))
        for path, value in leaves(json.loads(text)):
            found.add((command, path, value if path == ".steps[].step" else type(value).__name__))
    return found


def served(sidecar, paths):
    """The status of each path, each series with its type, and the keys of every log record."""
    status, hint = sidecar.get("/")
    paths.update(re.findall(r"/\w+", hint))  # The release runs first, and its page for 404 names them.
    found = {("http", path, sidecar.get(path)[0]) for path in paths}
    for family in text_string_to_metric_families(sidecar.metrics().text):
        for sample in family.samples:
            labels = sample.labels | ({"version": "any"} if "version" in sample.labels else {})
            found.add((family.type, sample.name, *sorted(labels.items())))
    keys = set.intersection(*map(set, sidecar.logs()))
    return found | {("http", "/", status)} | {("log", key) for key in keys}


def assert_nothing_is_lost(observe, *including):
    """`observe(version)` yields sets of facts. A version looks only at a kernel that it wrote itself."""
    old, new = (dict(observe(version)) for version in VERSIONS)
    names = {fact[1] for facts in old.values() for fact in facts}
    assert {"/readyz", "msg", "kubeletdnat_nodes", *including} <= names
    assert {scene: old[scene] - new[scene] for scene in old} == {scene: set() for scene in old}


def test_both_ends_of_a_tunnel_give_the_same_json_metrics_and_paths(topology, api, dual):
    pod, gateway = topology.control_plane, topology.gateway
    flags = [*dual, *SIGNS_OF_LIFE]
    at_gateway = [*flags, "--role", "gateway"]
    refused = ["--route", "203.0.113.0/24", "--tunnel-endpoint", "203.0.113.1"]
    paths = set()

    def observe(version):
        pod.version = gateway.version = version
        topology.add_node("a-worker", ["10.1.1.11", "2001:db8::11"], external="192.0.2.11")
        yield "empty pod", reports(pod, flags)
        yield "empty gateway", reports(gateway, at_gateway)

        ends = pod.controller(*flags), gateway.sidecar(*at_gateway)
        yield "controller", served(ends[0].wait_ready(), paths)
        yield "gateway's sidecar", served(ends[1].wait_ready(), paths)
        assert pod.ask("192.0.2.11", timeout=10) == "a-worker"
        yield "pod", reports(pod, flags)
        yield "gateway", reports(gateway, at_gateway)
        assert [end.stop() for end in ends] == [0, 0]

        api.set_addresses("a-worker", internal="10.1.1.12", external="192.0.2.11")
        api.add_node("b-clashing", "10.2.1.12")
        yield "trouble", reports(pod, [*flags, *refused])

        for name in ("a-worker", "b-clashing"):
            api.delete_node(name)
        for host in (pod, gateway):
            host.kubeletdnat("cleanup")
        gateway.forward(False)

    in_trouble = [".translations[].before", ".fields.a-worker", ".problems[].holder", ".refusedRoutes[]"]
    assert_nothing_is_lost(observe, ".other[].kind", "kubeletdnat_nodes_reachable", *in_trouble)


def test_members_of_a_mesh_give_the_same_json_metrics_and_paths(mesh):
    machines = worker, replica = mesh.add_worker("worker"), mesh.add_replica("replica")
    key_file = replica.host.directory / "key"
    paths = set()

    def observe(version):
        for machine in machines:
            machine.host.version = version
        agents = worker.start(), replica.start(*SIGNS_OF_LIFE, env={"KUBELETDNAT_KEY_FILE": key_file})
        for machine in machines:
            yield f"{machine.name}'s agent", served(machine.agent.wait_ready(), paths)
        mesh.wait_connected()
        for machine in machines:
            yield machine.name, reports(machine.host, machine.flags)
        assert [agent.stop() for agent in agents] == [0, 0]
        assert replica.wg("pubkey", input=key_file.read_text()) == replica.key
        key_file.unlink()

    assert_nothing_is_lost(observe, ".peers[].handshakeAgeSeconds", "kubeletdnat_peers")


def objects_at(version, path, folder):
    """What a user's kustomization gets that names this path: each object, and each container in it."""
    root = release.tree(version) / "manifests"
    folder.mkdir(parents=True)
    own = {"resources": [os.path.relpath(root / path, folder)]}
    if (
        yaml.safe_load((release.tree(OLD) / "manifests" / path / "kustomization.yaml").read_text()).get(
            "kind"
        )
        == "Component"
    ):
        own = {
            "resources": [os.path.relpath(root / "bases/apiserver", folder)],
            "components": own["resources"],
        }
    (folder / "kustomization.yaml").write_text(yaml.safe_dump(own))
    return {
        (thing["kind"], re.sub(r"-[a-z0-9]{10}$", "", thing["metadata"]["name"]), name)
        for thing in filter(None, manifests.build(folder))
        for where, name in leaves(thing)
        if where == ".kind" or where.lower().endswith("containers[].name")
    }


# Each has its upgrade step in the changelog.
BUDGET = "PodDisruptionBudget", "kubeletdnat-wireguard-gateway"
REMOVED = {
    "vpn/cluster": {("Deployment", "kubeletdnat-gateway", "forwarding")},
    "gateways/cluster": {
        ("Deployment", BUDGET[1], "forwarding"),
        *((*BUDGET, each) for each in (None, BUDGET[0])),
    },
}


def test_each_kustomize_path_still_builds_the_same_objects(tmp_path):
    root = release.tree(OLD) / "manifests"
    paths = [file.parent.relative_to(root) for file in root.rglob("kustomization.yaml")]
    assert Path("vpn/control-plane") in paths
    for path in paths:
        old, new = (objects_at(version, path, tmp_path / version / path) for version in VERSIONS)
        assert old
        assert old - new == REMOVED.get(str(path), set()), path


ALL_PODS = {"gateways": {"enabled": True}, "mesh": {"enabled": True}, "vpn": {"enabled": True}}
PLACED = {"nodeSelector": {"pool": "edge"}, "tolerations": [{"key": "edge", "operator": "Exists"}]}
# Each value of the release's chart, and none as its default is.
OTHER_VALUES = {
    "image": {"repository": "registry.example/other", "tag": "other", "pullPolicy": "Always"},
    "imagePullSecrets": [{"name": "registry"}],
    "nodeAccessNetworks": ["10.253.0.0/16", "fd00:253::/64"],
    "remoteNetworks": ["10.96.0.0/12", "192.0.2.0/24=240.0.2.0/24"],
    "flags": {"on-clash": "Reassign", "node-cidr": ["10.1.0.0/16", "10.2.0.0/16"], "log-debug": True},
    "env": {"GOMEMLIMIT": "400MiB"},
    "wireguardGo": True,
    "iptablesLegacy": True,
    "resources": {"requests": {"cpu": "20m", "memory": "65Mi"}, "limits": {"memory": "1Gi"}},
    "gateways": {"enabled": True, "replicas": 3, "flags": {"extra-port": "9100, 9101"}, **PLACED},
    "mesh": {"enabled": True, "clusterCIDRs": ["172.25.0.0/16"], "flags": {"mtu": 1400}, "cleanupSeconds": 7},
    "vpn": {"enabled": True, "secretName": "other", "flags": {"path-mtu": 0}, **PLACED},
    "controlPlane": {"token": False, "serviceChecks": False, "events": True},
    "monitoring": {"enabled": True, "labels": {"release": "other"}},
}


def rendered(version, values):
    """The chart's objects, each with the set of its leaves."""
    command = [find("helm"), "template", release.tree(version) / "manifests/chart", "--values=-"]
    text = subprocess.check_output(command, input=json.dumps(values), text=True, timeout=60)
    objects = filter(None, yaml.load_all(text, yaml.CSafeLoader))
    return {(thing["kind"], thing["metadata"]["name"]): set(leaves(thing)) for thing in objects}


def test_each_value_of_the_chart_has_the_same_effect():
    defaults = yaml.safe_load((release.tree(OLD) / "manifests/chart/values.yaml").read_text())
    assert dict(leaves(defaults)).keys() <= dict(leaves(OTHER_VALUES)).keys()

    (old_plain, old), (new_plain, new) = (
        [rendered(version, values) for values in (ALL_PODS, OTHER_VALUES)] for version in VERSIONS
    )
    assert old_plain.keys() - new_plain.keys() == {BUDGET}
    assert old.keys() - old_plain.keys() <= new.keys() - new_plain.keys()
    assert old_plain.keys() - old.keys() <= new_plain.keys() - new.keys()
    effects = {key: old[key] - old_plain[key] for key in old.keys() & old_plain.keys() - {BUDGET}}
    assert (".spec.replicas", 3) in effects["Deployment", "kubeletdnat-wireguard-gateway"]
    assert {key: effects[key] - new[key] for key in effects} == {key: set() for key in effects}
