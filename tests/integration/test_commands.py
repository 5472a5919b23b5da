"""The commands that run once, as a user meets them."""

import contextlib
import json
import os
import pty
import re
import subprocess
from pathlib import Path

import pytest

from kubeletdnat import __version__
from kubeletdnat.cli.parser import COMMANDS, parse
from tests.integration.files import fleet, from_file
from tests.lab import ACCESS_V4, node
from tests.lab.programs import SCRIPTS

pytestmark = pytest.mark.usefixtures("cold_start")

FIXTURES = Path(__file__).parents[1] / "fixtures"
ODD_SHAPES = ["--node-access-network", ACCESS_V4, "--nodes", FIXTURES / "odd-shapes.yaml"]


def on_a_terminal(host, *arguments):
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    with host.enter():
        process = subprocess.Popen([SCRIPTS / "kubeletdnat", *arguments], env={"TERM": "xterm"}, **streams)
    os.close(theirs)
    shown = b""
    with process, open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
        while piece := terminal.read(65536):
            shown += piece
    assert process.returncode == 0, shown
    return shown.decode()


def test_render_gives_the_worked_example_without_any_privilege(host):
    result = host.run("setpriv", "--bounding-set=-all", SCRIPTS / "kubeletdnat", "render", *ODD_SHAPES)
    assert result.stdout == (
        "*nat\n:node-access-dnat - [0:0]\n-A OUTPUT -j node-access-dnat\n-A POSTROUTING -o tun0 -j "
        "MASQUERADE\n"
        f"{(FIXTURES / 'odd-shapes.rules').read_text()}COMMIT\n"
    )
    assert "a-newer-clash: clash: access address 10.254.0.1 is held by plain" in result.stderr


@pytest.mark.parametrize(
    ("format", "tool"), [("nft", ["nft", "-f", "-"]), ("iptables", ["iptables-nft-restore", "--noflush"])]
)
def test_what_render_prints_is_what_reconcile_writes(host, format, tool):
    host.run(*tool, input=host.kubeletdnat("render", *ODD_SHAPES, "--format", format).stdout)
    assert host.kubeletdnat("plan", *ODD_SHAPES, "--no-routes", "--exit-code").returncode == 0


def test_render_as_json_reads_stdin(host):
    flags = ["--node-access-network", ACCESS_V4, "--nodes", "-", "--format", "json"]
    piped = json.dumps(node("worker", "10.1.1.11")).encode("utf-16")
    assert json.loads(host.kubeletdnat("render", *flags, input=piped).stdout) == {
        "role": "control-plane",
        "interface": "tun0",
        "translations": [{"address": "10.1.1.11", "port": 10250, "to": "10.254.1.11", "node": "worker"}],
        "routes": [ACCESS_V4],
        "peers": [],
        "nodes": [
            {
                "name": "worker",
                "ready": True,
                "addresses": ["10.1.1.11"],
                "port": 10250,
                "targets": ["10.1.1.11"],
                "accessAddresses": ["10.254.1.11"],
                "problems": [],
            }
        ],
    }


def test_plan_says_which_node_and_field_each_change_comes_from(pod, backend):
    before = [node("gone", "10.1.0.1"), node("moved", "10.1.0.2", "192.0.2.2"), node("ported", "10.1.0.3")]
    after = [
        node("moved", "10.1.0.22", "192.0.2.2"),
        node("new", "10.1.0.4"),
        node("ported", "10.1.0.3", port=10351),
    ]
    pod.kubeletdnat("reconcile", *from_file(pod, *before), "--backend", backend)
    flags, writes = from_file(pod, *after, node("twin", "10.2.0.4")), pod.writes()

    result = pod.kubeletdnat("plan", *flags, "--exit-code", check=False)
    assert (result.returncode, result.stderr) == (3, "")
    assert result.stdout == f"""\
node moved
    access address: 10.254.0.2 -> 10.254.0.22
    status.addresses: 10.1.0.2, 192.0.2.2 -> 10.1.0.22, 192.0.2.2
  - 10.1.0.2:10250 -> 10.254.0.2:10250                           status.addresses
  + 10.1.0.22:10250 -> 10.254.0.22:10250                         status.addresses[InternalIP]
  ~ 192.0.2.2:10250 -> 10.254.0.22:10250 (was 10.254.0.2:10250)  status.addresses[ExternalIP]
node new
  + 10.1.0.4:10250 -> 10.254.0.4:10250  status.addresses[InternalIP]
node ported
    status.daemonEndpoints.kubeletEndpoint.Port: 10250 -> 10351
  - 10.1.0.3:10250 -> 10.254.0.3:10250  status.daemonEndpoints.kubeletEndpoint.Port
  + 10.1.0.3:10351 -> 10.254.0.3:10351  status.daemonEndpoints.kubeletEndpoint.Port
nodes that are gone
  - 10.1.0.1:10250 -> 10.254.0.1:10250
refusals
  + 10.2.0.4:10250
problems
  ! twin: clash: access address 10.254.0.4 is held by new for 10.1.0.4

4 to add, 1 to change, 3 to remove. 4 rules on {backend}.
"""  # fmt: skip
    assert pod.writes() == writes


def test_plan_as_json_and_after_the_round(pod):
    flags = [*from_file(pod, node("worker", "10.1.1.11")), "--backend", "iptables-nft"]
    assert json.loads(pod.kubeletdnat("plan", *flags, "-o", "json").stdout) == {
        "backend": "iptables-nft",
        "changed": True,
        "translations": [
            {
                "action": "add",
                "address": "10.1.1.11",
                "port": 10250,
                "before": None,
                "after": "10.254.1.11",
                "node": "worker",
                "field": "status.addresses[InternalIP]",
            }
        ],
        "fields": {},
        "other": [
            {"kind": "fixed rules", "action": "add", "detail": "-A OUTPUT -j node-access-dnat"},
            {"kind": "fixed rules", "action": "add", "detail": "-A POSTROUTING -o tun0 -j MASQUERADE"},
            {"kind": "routes", "action": "add", "detail": "10.254.0.0/16 dev tun0 metric 1000000"},
            {"kind": "routes", "action": "add", "detail": "unreachable 10.254.0.0/16 metric 1000001"},
        ],
        "refusedRoutes": [],
        "problems": [],
    }
    assert (pod.netfilter(), pod.ip("route show proto 107")) == ({}, "")
    assert (
        pod.kubeletdnat("reconcile", *flags).stdout
        == "1 rule for 1 node, on iptables-nft: updated routes, rules\n"
    )
    assert pod.kubeletdnat("plan", *flags, "--exit-code").stdout == "No changes. 1 rule on iptables-nft.\n"


def test_a_terminal_gets_colour_and_a_long_list_shows_progress(host, api, flags):
    api.add_nodes(fleet(260))
    shown = on_a_terminal(host, "plan", *flags)
    assert "\x1b[32m+ 10.1.0.1:10250" in shown
    assert "listing Nodes" in shown
    assert "250/260" in shown


def test_bad_input_gets_one_line_and_changes_nothing(host):
    good = from_file(host, node("worker", "10.1.1.11"))
    host.kubeletdnat("reconcile", *good)
    writes, whole = host.writes(), Path(good[-1]).read_text()
    bomb = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))
    files = [
        "",
        whole[:-30],
        "NAME STATUS\nworker Ready\n",
        '{"kind": "PodList", "items": [{}]}',
        "[" * 10**6,
        bomb,
    ]
    attempts = [(["reconcile", *good[:-1], "-"], text) for text in files] + [
        (arguments, "")
        for arguments in (
            [],
            ["frobnicate"],
            ["reconcile", *good[2:]],
            ["reconcile", *good[:-1], "missing.json"],
            ["reconcile", *good[:-1], "/dev/zero"],
            ["reconcile", *good, "--route", "10.0.0.0/33\n"],
            ["reconcile", *good[:2], "--kubeconfig", good[-1]],
            ["render", *good, "--format", "ip6tables"],
            ["run", *good],
        )
    ]
    for arguments, text in attempts:
        result = host.kubeletdnat(*arguments, input=text, check=False)
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1), result.stderr
    assert host.writes() == writes


def test_a_closed_pipe_or_a_full_disk_is_no_traceback(host):
    flags = subprocess.list2cmdline(from_file(host, *fleet(2000)))
    result = host.run("sh", "-c", f"{SCRIPTS / 'kubeletdnat'} render {flags} | head -n 1")
    assert (result.stdout, result.stderr) == ("*nat\n", "")
    result = host.run("sh", "-c", f"{SCRIPTS / 'kubeletdnat'} render {flags} > /dev/full", check=False)
    assert (result.returncode, result.stderr) == (1, "kubeletdnat: [Errno 28] No space left on device\n")


def test_the_controllers_help_gives_its_own_syntax_and_default(host):
    shown = host.run(SCRIPTS / "kubeletdnat-controller", "-h").stdout
    assert shown.startswith("kubeletdnat-controller is `kubeletdnat run --backend iptables`")
    assert "--node-access-network" in shown


def test_console_logs_are_one_plain_line_a_record(host):
    flags = from_file(host, node("a", "10.1.1.11"), node("b\n", "10.2.1.11"))
    lines = host.kubeletdnat("reconcile", *flags, "--log-format", "console").stderr.splitlines()
    assert all(re.match(r"\d\d:\d\d:\d\d\.\d{3} (INFO|WARNING) ", line) for line in lines), lines
    assert any('node="b\\n"  reason="clash"' in line for line in lines), lines


def test_help_has_examples_that_parse_and_version_has_the_number(host):
    assert host.kubeletdnat("--version").stdout == f"kubeletdnat {__version__}\n"
    assert host.run(SCRIPTS / "kubeletdnat-controller", "-version").stdout == f"kubeletdnat {__version__}\n"
    for command, (_, *examples) in COMMANDS.items():
        shown = host.kubeletdnat(command, "--help").stdout
        for example in examples:
            assert example in shown
            parsed = parse(example.rpartition("kubeletdnat ")[2].split())
            assert parsed.command == ("run" if command == "router" else command)
