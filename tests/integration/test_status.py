"""`status`: which nodes are programmed, and why the others are not."""

import json
import re
import sys

import pytest

from tests.integration.patient import ACCESS, EXTERNAL, INTERNAL, WORKER, Patient
from tests.lab import node
from tests.lab.programs import CHECKOUT, SCRIPTS

FLEET = [
    WORKER,
    node("x-clash", "10.2.1.11", ready=False),
    node("y-shares", "10.1.1.12", EXTERNAL, port=10250),
    node("z-lost"),
]
ON_A_TERMINAL = "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))"
COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def test_the_table_and_the_json_of_a_control_plane(pod):
    patient = Patient(pod, nodes=FLEET)
    assert patient.status() == (
        "NODE      READY  ADDRESSES              PORT   ACCESS       PROGRAMMED  WHY\n"
        "worker    yes    10.1.1.11,192.0.2.101  10250  10.254.1.11  yes\n"
        "x-clash   no     10.2.1.11              10250  -            no          "
        "clash: access address 10.254.1.11 is held by worker for 10.1.1.11\n"
        "y-shares  yes    10.1.1.12,192.0.2.101  10250  10.254.1.12  partly      "
        "address-taken: 192.0.2.101:10250 is held by worker\n"
        "z-lost    yes    -                      -      -            no          "
        "no-address: it lists no IP address\n"
        "\n"
        "2 of 4 nodes programmed on nftables; tun0 is up.\n"
    )
    document = json.loads(patient.status("-o", "json"))
    assert document["interface"] == {"name": "tun0", "state": "up"}
    assert document["nodes"][0] == {
        "name": "worker",
        "ready": True,
        "addresses": [INTERNAL, EXTERNAL],
        "port": 10250,
        "targets": [INTERNAL],
        "accessAddresses": [ACCESS],
        "problems": [],
        "programmed": True,
        "whyNot": None,
    }
    (problem,) = document["nodes"][1]["problems"]
    assert (problem["reason"], problem["holder"]) == ("clash", "worker")

    manual = (CHECKOUT / "docs/reference.md").read_text()
    assert [key for key in (*document, *document["nodes"][0], *problem) if f"`{key}`" not in manual] == []


def test_a_gateway_is_judged_by_its_kernel_and_nothing_is_written(topology):
    gateway = topology.gateway
    patient = Patient(gateway, "--role", "gateway", "--backend", "iptables-nft", nodes=FLEET)
    gateway.sh("iptables-nft -t nat -D node-access-dnat 1")
    writes = gateway.writes()
    document = json.loads(patient.status("-o", "json"))
    assert (document["role"], document["backend"], gateway.writes()) == ("gateway", "iptables-nft", writes)
    assert [item["programmed"] for item in document["nodes"]] == [False, False, True, False]
    assert "missing from the kernel" in document["nodes"][0]["whyNot"]

    gateway.sh("iptables-nft -t nat -I node-access-dnat -j RETURN")
    assert re.search(
        r"^y-shares .* no +somebody has added `-A node-access-dnat -j RETURN`", patient.status(), re.M
    )

    gateway.sh("iptables-nft -t nat -F PREROUTING")
    topology.tunnel.delete()
    table = patient.status()
    assert re.search(r"^y-shares .* no +the kernel lacks `-A PREROUTING -i tun0 ", table, re.MULTILINE)
    assert table.endswith("0 of 4 nodes programmed on iptables-nft; tun0 is missing.\n")


@pytest.mark.parametrize("on_a_terminal", [False, True])
def test_text_from_nodes_stays_text(host, on_a_terminal):
    names = {
        "a\x1b[2J\x1b]0;title\x07\x9b31m": r"a\x1b[2J\x1b]0;title\x07\x9b31m",
        "b[bold red]markup[/][/nonsense]:smile:": "b[bold red]markup[/][/nonsense]:smile:",
        "c\r\nforged\u202e{node}": r"c\r\nforged\u202e{node}",
        "d" * 253: "d" * 253,
    }
    # They clash, so the first name also appears in the others' reasons and in the remedy.
    nodes = [node(name, f"10.{number}.1.11") for number, name in enumerate(names)]
    flags = Patient(host, nodes=nodes, programmed=False).flags
    wrapper = [sys.executable, "-c", ON_A_TERMINAL] if on_a_terminal else []

    def run(command):
        environment = {"TERM": "xterm", "COLUMNS": 40}
        said = host.run(
            *wrapper, SCRIPTS / "kubeletdnat", command, *flags, env=environment, check=False
        ).stdout
        assert bool(COLOUR.search(said)) == on_a_terminal
        lines = COLOUR.sub("", said).replace("\r\n", "\n").split("\n")
        assert all(line.isprintable() for line in lines), lines
        return lines

    shown = list(names.values())
    assert [line[:253].rstrip() for line in run("status")[:5]] == ["NODE", *shown]
    assert f"give {shown[1]} or {shown[0]} another address" in run("doctor")[-2]
    if not on_a_terminal:
        said = host.kubeletdnat("status", *flags, "-o", "json").stdout
        assert said.isascii()
        assert [item["name"] for item in json.loads(said)["nodes"]] == list(names)
