"""docs/reference.md says what the code exports."""

import re
from ipaddress import ip_network
from pathlib import Path
from unittest import mock

import pytest

from kubeletdnat.config import Config
from kubeletdnat.egress.relay import empty_tally
from kubeletdnat.observe.gauges import RouterGauges
from kubeletdnat.observe.metrics import Metrics
from kubeletdnat.plan.gateways import Choice, GatewayPeer, Gateways
from kubeletdnat.plan.seed import Seed
from kubeletdnat.router.handshakes import Result
from kubeletdnat.sync.status import Status

PAGE = (Path(__file__).parents[2] / "docs/reference.md").read_text()
# Any text can be in these, so the page does not list their values.
OPEN_LABELS = {"version", "python", "backend", "role", "gateway", "holder"}


def exported(**settings):
    """Each family by its name in a scrape, but for the process's, which are the library's."""
    config = Config(access_networks=(ip_network("10.254.0.0/16"),), **settings)
    gateway = GatewayPeer("name", "holder", "key", "", (ip_network("198.19.0.1"),), ())
    metrics = Metrics(
        config, Status("nftables", "", gateways=Gateways((gateway,), Choice(holders=("key", None, None))))
    )
    metrics.gauges.read_round_trips = lambda: {"key": 0.001}
    with mock.patch("kubeletdnat.egress.protocol.read_tally", return_value=empty_tally()):
        families = list(metrics.registry.collect())
    return {
        family.name + ("_total" if family.type == "counter" else ""): family
        for family in families
        if not family.name.startswith("process_")
    }


def rows(heading):
    """The words in backticks, or else the text, of each cell of the table under a heading."""
    section = PAGE.partition(f"### {heading}\n")[2].partition("\n#")[0]
    lines = [line.strip("|").split("|") for line in section.splitlines() if line.startswith("| `")]
    return [[re.findall(r"`(.+?)`", cell) or cell.split() for cell in line] for line in lines]


def labels_of(family):
    return {label for sample in family.samples for label in sample.labels} - {"le"}


@pytest.mark.parametrize(
    ("heading", "settings"),
    [
        ("Always", {}),
        ("With `--probe-period`", {"probe_period": 60}),
        ("With `--wireguard`", {"wireguard": True}),
        ("With `--egress-socket`", {"egress_socket": "/socket"}),
    ],
)
def test_each_table_has_the_names_types_and_labels(heading, settings):
    others = exported() if settings else {}
    families = {name: family for name, family in exported(**settings).items() if name not in others}
    documented = {name: (kind, set(labels)) for (name,), (kind,), labels, _ in rows(heading)}
    assert documented == {name: (family.type, labels_of(family)) for name, family in families.items()} != {}


def test_the_routers_table_has_the_names_types_labels_and_values():
    gauges = RouterGauges(Seed, mock.Mock(answered=0, unanswered=0), dict.fromkeys(Result, 0))
    assert [
        (name, kind, labels, set(values)) for (name,), (kind,), labels, values in rows("On a router")
    ] == [
        (
            each.samples[0].name,
            each.type,
            [*labels_of(each)],
            {v for s in each.samples for v in s.labels.values()},
        )
        for each in gauges.collect()
    ]


def test_the_values_of_each_label_are_listed():
    values = {}
    for family in exported(probe_period=60, wireguard=True).values():
        for label in labels_of(family) - OPEN_LABELS:
            values.setdefault(label, set()).update(sample.labels[label] for sample in family.samples)
    assert {label: set(listed) for (label,), listed in rows("Label values")} == values
