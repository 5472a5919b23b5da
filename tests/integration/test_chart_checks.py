"""The chart refuses just the flags that the program would refuse at its start."""

import json
import random
import shutil
import subprocess

import pytest
import yaml

from kubeletdnat.config import PREFIX
from kubeletdnat.config.sources import FLAGS, build
from kubeletdnat.errors import InputError
from tests.lab import ACCESS_V4
from tests.lab.manifests import MANIFESTS
from tests.lab.programs import find

TAKES = yaml.safe_load((MANIFESTS / "chart/files/flags.yaml").read_text())
DECIDED_BY_THE_CHART = {"role", "wireguard", "member-namespace", "metrics-address", "node-name"}
DECIDED_BY_THE_CHART |= {"egress-socket", "install-gateways", "gateway-pod"}  # it refuses them
PODS = {
    "gateways": {"role": "gateway", "wireguard": "true"},
    "mesh": {"role": "node", "wireguard": "true", "node-name": "worker"},
    "vpn": {"role": "gateway"},
}
TEXTS = """
    0 1 00 010 32 33 575 576 1400 65535 65536 1000000000 1000000001 -1 1.5 1e3 0x10 True F yes any ANY
    private Private auto nftables IPTABLES-nft iptables-legacy report Reassign reasign json console
    InternalIP externalip Hostname 1m30s 500ms 9ms 10ms 0s .5h 1.s 10µs 8760h 8761h 5d 1m30 s tun0
    a-very-long-interface INPUT KDNAT-x my.chain -x 10.1.0.0/16 10.1.2.3/32 10.1.0.0/33 10.1.0.0/99
    10.1.0.0/016 10.1.0.256/24 10.01.0.0/16 10.1.0/24 10.1.0.0/ 0.0.0.0/0 fd00:9::/64 FD00::1/128 fd00::/129
    ::/0 1:2:3:4:5:6:7:8/64 1:2:3:4:5:6:7::/64 1:2:3:4:5:6:7/64 1:2:3:4::5:6:7:8/64 fd00::1::/64 fd00:::/64
    :fd00::/64 fd000::/16 fd00::10.1.0.0/112 10.1.0.0::/64 ::ffff:10.1.0.0/112 abcd/16 a:b/16 192.0.2.0/24
    192.0.2.0/24=240.0.2.0/24 192.0.2.0/24=240.0.0.0/16 10.1.0.0/16=fd00::/16 10.1.0.0/16= 10.0.0.0/7
    127.0.0.0/24=240.0.0.0/24 10.1.0.0/16=169.254.0.0/16 100.64.0.0/10 172.32.0.0/16 224.0.1.0/24 fe80::/64
    192.0.2.1 192.0.2.1:443 192.0.2.1:0 192.0.2.1:65536 192.0.2.1: [192.0.2.1] 0.0.0.0 127.0.0.1:7838
    224.0.0.1 :5432 :0 2001:db8::1 [2001:db8::1] [2001:db8::1]:443 [2001:db8::1]:x [::]:1 ::1 fe80::1
    255.255.255.255 169.254.1.1 0.1.2.3 Seed.example:7838 seed.example. seed_1.example localhost seed.1 a=b
    a==b,!c a!=b a>1 a>b example.com/a=b A_/b=c =b 80,443 80,,443 80, any,80 10.1.0.0/16,fd00:9::/64
    private,192.0.2.0/24=240.0.2.0/24
""".split()  # noqa: SIM905
TEXTS += ["a in (b, c), d", "a notin ()", "a in b", " 80 , 443 ", " true", "10.1.0.0/16 = 240.1.0.0/16", " "]

NETWORKS = """
    10.0.0.0/8 10.96.0.0/12 10.244.0.0/16 10.244.1.0/24 10.254.0.0/16 10.254.8.0/24 172.16.0.0/12
    172.25.0.0/16 192.168.0.0/16 198.19.0.0/24 198.19.0.0/31 240.0.0.0/16 250.96.0.0/16 251.16.0.0/12
    fd00::/8 fd00:254::/64 fd00:96::/108 fd6b::/16 fc00:96::/108
""".split()  # noqa: SIM905
REMOTE = [*NETWORKS[:9], *NETWORKS[14:18], "private", "private", "private"]
REMOTE += [
    "10.244.0.0/16=240.0.0.0/16",
    "10.0.0.0/8=240.0.0.0/8",
    "192.0.2.0/24=250.96.0.0/24",
    "10.96.0.0/16=250.96.0.0/16",
]


def refusal_by_the_program(flags):
    try:
        build({}, {PREFIX + name.upper().replace("-", "_"): text for name, text in flags.items()}).check()
    except InputError as error:
        return str(error)
    return ""


@pytest.fixture
def assert_both_agree(tmp_path):
    """One run of Helm judges every case, by the chart's own templates."""
    chart = tmp_path / "chart"
    shutil.copytree(MANIFESTS / "chart", chart)
    (chart / "templates/verdicts.yaml").write_text(
        '{{- $known := .Files.Get "files/flags.yaml" | fromYaml }}\n'
        'verdicts:\n{{- range .Files.Get "cases.json" | fromJsonArray }}\n'
        '- {{ include "kubeletdnat.problems" (dict "known" $known "flags" .) | toJson }}\n{{- end }}\n'
    )

    def compare(cases):
        (chart / "cases.json").write_text(json.dumps(cases))
        command = [find("helm"), "template", chart, "--show-only=templates/verdicts.yaml"]
        said = yaml.load(subprocess.check_output(command, timeout=120), yaml.CSafeLoader)["verdicts"]
        verdicts = list(zip(cases, said, map(refusal_by_the_program, cases), strict=True))
        assert [each for each in verdicts if bool(each[1]) != bool(each[2])] == []
        assert len(cases) / 10 < sum(map(bool, said)) < len(cases) * 9 / 10

    return compare


def test_the_chart_knows_each_flag_of_run():
    of_run = {flag.name for flag in FLAGS.values() if not flag.commands or "run" in flag.commands}
    assert {f"--{name}" for name in TAKES} == of_run


def test_each_flag_takes_the_same_values(assert_both_agree):
    # Flags that are parsed alike in both need only one turn.
    parsers = {flag.name.removeprefix("--"): (flag.parse, flag.repeats) for flag in FLAGS.values()}
    names = {(str(TAKES[name]), parsers[name]): name for name in TAKES if name not in DECIDED_BY_THE_CHART}
    assert_both_agree(
        [
            PODS["mesh" if name == "endpoint" else "vpn"] | {"node-access-network": ACCESS_V4, name: text}
            for name in names.values()
            for text in TEXTS
        ]
    )


def test_the_same_flags_fit_together(assert_both_agree):
    chance = random.Random(1)
    choices = {
        "node-access-network": (0.4, NETWORKS),
        "remote-network": (0.8, REMOTE),
        "cluster-cidr": (0.4, NETWORKS),
        "member-network": (0.15, NETWORKS),
        "route": (0.15, NETWORKS),
        "pod-cidr": (0.05, NETWORKS),
        "keep-local": (0.05, [":5432", "192.0.2.0/24"]),
        "endpoint": (0.1, ["auto", "10.254.0.1:7838", "172.25.0.1", "192.0.2.1"]),
        "host-bits": (0.1, ["8", "16", "17"]),
        "mtu": (0.1, ["0", "1279", "1280"]),
    }

    def case():
        kind = chance.choice(list(PODS))
        flags = PODS[kind] | {"node-access-network": ACCESS_V4}
        for name, (share, texts) in choices.items():
            if chance.random() < share and (kind, name) != ("mesh", "remote-network"):
                flags[name] = ",".join(
                    chance.sample(texts, chance.randint(1, 2) if TAKES[name].get("list") else 1)
                )
        return flags

    assert_both_agree([case() for _ in range(250)])
