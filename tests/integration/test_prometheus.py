"""The metrics, alerts and dashboard, as Prometheus's own programs judge them."""

import itertools
import json
import math
import re

import pytest

from tests.lab import eventually, node
from tests.lab.accounts import Accounts
from tests.lab.gateways import Gateways
from tests.lab.manifests import build
from tests.lab.programs import CHECKOUT
from tests.lab.prometheus import Prometheus, dashboard, queries, rules, write_rules

TARGET = {"job": "kubeletdnat", "namespace": "hosted", "pod": "apiserver"}
# An hour of samples, one a minute.
ZERO, ONE, TWO, RISING, THE_TIME = "0x60", "1x60", "2x60", "0+1x60", "0+60x60"
BLIP, DIP = "0x56 1x3", "1x56 0x3"
ISOLATED = {"kubeletdnat_peers handshake=fresh": ZERO, "kubeletdnat_peers handshake=never": TWO}
A_GATEWAY = {"kubeletdnat_backend_info role=gateway backend=nftables": ONE}

# For each alert: series that fire it, the labels and words that it then has, and sets of series that do not.
CASES = {
    "KubeletDNATDown": (
        {"up": ZERO}, {},
        "Rules in the kernel keep working, but may not follow the Nodes.",
        [{"up": ONE}, {"up": DIP}],
    ),
    "KubeletDNATTunnelDown": (
        {"kubeletdnat_vpn_interface_up": ZERO}, {},
        "No kubelet can be reached through it.",
        [{"kubeletdnat_vpn_interface_up": ONE}, {"kubeletdnat_vpn_interface_up": "1x58 0x1"}],
    ),
    "KubeletDNATPathDown": (
        {"kubeletdnat_path_up": "1x58 0x1", "process_start_time_seconds": ZERO}, {},
        "The tunnel or its far end is down.",
        [
            {"kubeletdnat_path_up": ONE},
            {"kubeletdnat_path_up": "1x59 0"},
            {"kubeletdnat_path_up": "_x58 0x2", "process_start_time_seconds": "_x58 3480x2"},
        ],
    ),
    "KubeletDNATSocketFailing": (
        {"kubeletdnat_egress_dials_total target=none result=too-many": RISING}, {},
        "Its API server's calls to the hosted cluster fail.",
        [{"kubeletdnat_egress_up": ONE, "kubeletdnat_egress_dials_total target=none result=refused": RISING}],
    ),
    "KubeletDNATNodesUnreachable": (
        {"kubeletdnat_nodes_unreachable reason=no-answer": TWO}, {"reason": "no-answer"},
        "2 Ready nodes give no-answer.",
        [{"kubeletdnat_nodes_unreachable reason=no-answer": BLIP}],
    ),
    "KubeletDNATServicesUnreachable": (
        {"kubeletdnat_services_unreachable reason=not-carried": TWO}, {"reason": "not-carried"},
        "2 Services give not-carried.",
        [
            {"kubeletdnat_services_unreachable reason=no-answer": BLIP},
            {"kubeletdnat_services_unreachable reason=no-backend": TWO},
        ],
    ),
    "KubeletDNATNodesNotProgrammed": (
        {"kubeletdnat_nodes state=clash": TWO}, {"state": "clash"},
        "2 nodes are clash.",
        [{"kubeletdnat_nodes state=programmed": TWO, "kubeletdnat_nodes state=no-address": BLIP}],
    ),
    "KubeletDNATApiSilent": (
        {"kubeletdnat_last_api_contact_timestamp_seconds": "0+60x30 1800x29"}, {},
        "New and changed nodes get no rules.",
        [{"kubeletdnat_last_api_contact_timestamp_seconds": THE_TIME}],
    ),
    "KubeletDNATStepFailing": (
        {"kubeletdnat_failures_total step=rules": RISING}, {"step": "rules"},
        "The step is rules.",
        [{"kubeletdnat_failures_total step=rules": BLIP, "kubeletdnat_failures_total step=watch": RISING}],
    ),
    "KubeletDNATSyncStale": (
        {"kubeletdnat_last_sync_timestamp_seconds": ZERO}, {},
        "No round has ended without a failing step for a long time.",
        [{"kubeletdnat_last_sync_timestamp_seconds": THE_TIME}],
    ),
    "KubeletDNATRouteRefused": (
        {"kubeletdnat_routes_refused": ONE}, {},
        "It would capture something that the pod needs.",
        [{"kubeletdnat_routes_refused": ZERO}],
    ),
    "KubeletDNATDrift": (
        {"kubeletdnat_drift_repairs_total step=routes": RISING}, {"step": "routes"},
        "It has to repair routes again and again.",
        [{"kubeletdnat_drift_repairs_total step=routes": "0+0.1x60"}],
    ),
    "KubeletDNATMeshIsolated": (
        ISOLATED | {"kubeletdnat_gateways state=silent": ZERO},
        {"handshake": "fresh"},
        "This member has peers, and no recent handshake with any.",
        [
            {"kubeletdnat_peers handshake=fresh": ONE, "kubeletdnat_peers handshake=never": TWO},
            {"kubeletdnat_peers handshake=fresh": ZERO, "kubeletdnat_peers handshake=never": ZERO},
            ISOLATED | {"kubeletdnat_gateways state=silent": TWO},
            ISOLATED | A_GATEWAY,
        ],
    ),
    "KubeletDNATNoReplica": (
        ISOLATED | A_GATEWAY, {"handshake": "fresh"},
        "It knows of replicas, and has no recent handshake with any.",
        [ISOLATED, ISOLATED | A_GATEWAY | {"kubeletdnat_peers handshake=fresh": ONE}],
    ),
    "KubeletDNATNoGateway": (
        {"kubeletdnat_gateway_unreached": BLIP}, {},
        "Kubelets and webhooks behind the gateways are cut off.",
        [{"kubeletdnat_gateway_unreached": ZERO}, {"kubeletdnat_gateway_unreached": "0x58 1x1"}],
    ),
    "KubeletDNATGatewaySilent": (
        {"kubeletdnat_gateway_up gateway=g holder=one": ZERO, "kubeletdnat_gateway_unreached": ZERO},
        {"gateway": "g", "holder": "one"},
        "one is silent or misses a node, so it cannot take over.",
        [
            {"kubeletdnat_gateway_up gateway=g holder=one": "1x53 0x6"},
            {"kubeletdnat_gateway_up gateway=g holder=one": ZERO, "kubeletdnat_gateway_unreached": ONE},
        ],
    ),
    "KubeletDNATGatewayFlapping": (
        {"kubeletdnat_gateway_failovers_total": "0+0.2x60"}, {},
        "Each failover can fail the calls that are under way.",
        [{"kubeletdnat_gateway_failovers_total": "0x40 2x19"}],
    ),
    "KubeletDNATWebhookBlocksGateways": (
        {"kubeletdnat_blocking_webhooks match=certain": ONE}, {"match": "certain"},
        "If all gateways are lost at once, none can be replaced.",
        [
            {"kubeletdnat_blocking_webhooks match=certain": BLIP},
            {"kubeletdnat_blocking_webhooks match=possible": ONE},
        ],
    ),
    "KubeletDNATRouterDown": (
        {"up part=router": "1x50"}, {"part": "router"},
        "No tenant's gateway can find a new replica, or a lost one.",
        [{"up": ZERO}, {"up part=router": ZERO, "up part=router pod=other": ONE}],
    ),
    "KubeletDNATRouterLacksKeys": (
        {"kubeletdnat_router_pods state=no-answer": TWO}, {"state": "no-answer"},
        "2 pods give no-answer.",
        [{"kubeletdnat_router_pods state=no-answer": BLIP, "kubeletdnat_router_pods state=no-key": TWO}],
    ),
    "KubeletDNATRouterDropsHandshakes": (
        {"kubeletdnat_router_handshakes_total result=shed": RISING}, {"result": "shed"},
        "Handshakes keep ending as shed.",
        [{"kubeletdnat_router_handshakes_total result=unknown": RISING}],
    ),
}  # fmt: skip


@pytest.fixture
def sidecar(api, host):
    """A member of the mesh with a probe, which has every metric."""
    with Accounts(api) as accounts:
        accounts.install(build("mesh/cluster"))
        api.add_node("first", "10.1.1.11", annotations={"kubeletdnat.io/public-key": "A" * 42 + "E="})
        yield accounts.run(host, "mesh/control-plane").wait_ready()


def rule_test(alert, series, expected):
    def name(short):
        metric, *pairs = short.split()
        labels = TARGET | dict(pair.split("=") for pair in pairs)
        return metric + "{" + ",".join(f'{key}="{value}"' for key, value in labels.items()) + "}"

    return {
        "interval": "1m",
        "input_series": [{"series": name(short), "values": values} for short, values in series.items()],
        "alert_rule_test": [{"eval_time": "60m", "alertname": alert, "exp_alerts": expected}],
    }


def test_promtool_finds_nothing_wrong_with_the_metrics(sidecar):
    text = sidecar.metrics().text
    assert "kubeletdnat_peers" in text
    assert "kubeletdnat_nodes_unreachable" in text
    result = sidecar.host.run("promtool", "check", "metrics", input=text)
    assert result.stdout + result.stderr == ""


def test_the_series_do_not_grow_with_the_fleet(api, sidecar):
    def series():
        return [(sample.name, sample.labels) for sample in sidecar.metrics().samples]

    before = series()
    api.add_nodes(node(f"node-{n}", f"10.{1 + n % 2}.2.{1 + n // 2}" if n % 5 else ()) for n in range(100))
    eventually(lambda: sidecar.metrics()["kubeletdnat_nodes"], 60, equals=101)
    assert sidecar.metrics().value("kubeletdnat_nodes", state="clash") > 0
    assert series() == before


def test_each_alert_fires_when_it_should_and_not_otherwise(host):
    assert [rule["alert"] for rule in rules()] == list(CASES)
    tests = []
    for rule in rules():
        firing, labels, words, quiet = CASES[rule["alert"]]
        alert = {
            "exp_labels": TARGET | labels | rule["labels"],
            "exp_annotations": rule["annotations"] | {"description": f"hosted/apiserver: {words}"},
        }
        tests += [
            rule_test(rule["alert"], firing, [alert]),
            *(rule_test(rule["alert"], s, []) for s in quiet),
        ]
    cases = host.directory / "cases.json"
    cases.write_text(
        json.dumps(
            {"rule_files": [str(write_rules(host.directory))], "evaluation_interval": "1m", "tests": tests}
        )
    )
    assert "SUCCESS" in host.run("promtool", "test", "rules", cases).stdout


def test_each_alert_links_to_its_own_section():
    headings = re.findall(r"^## (KubeletDNAT\w+)$", (CHECKOUT / "docs/alerts.md").read_text(), re.MULTILINE)
    links = {rule["alert"]: rule["annotations"]["runbook_url"] for rule in rules()}
    assert links == {heading: f"docs/alerts.md#{heading.lower()}" for heading in headings}


def test_a_real_prometheus_has_data_for_each_dashboard_query_and_each_alert(lab, api):
    world = Gateways.of(lab, api, replicas=2, gateways=1)
    egress = world.replicas[1].use_socket()
    _, sidecar, with_socket = world.start("--probe-period", "1m")
    prometheus, of_the_socket = Prometheus.beside(sidecar), Prometheus.beside(with_socket)
    # A quantile has no value until something is observed between two scrapes.
    api.add_node("second", "10.1.1.12", ready=False)

    def has_data(expression):
        if is_of_the_socket := "_egress_" in expression:
            egress.ask("worker")
        series = (of_the_socket if is_of_the_socket else prometheus).ask(expression)
        return any(math.isfinite(value) for _, value in series)

    def colours():
        return [prometheus.colour(title) for title in ("Tunnels down", "Unreachable nodes, worst pod")]

    # Only replicas are scraped. test_fleet.py has a router.
    asked = [
        each.replace('role="gateway"', 'role="control-plane"') for each in queries() if "router" not in each
    ]
    for variable in dashboard()["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        asked.append(selector + f' and on () count(kubeletdnat_build_info{{{label}!=""}})')
    eventually(lambda: list(itertools.filterfalse(has_data, asked)), 120, equals=[])

    eventually(colours, 60, equals=["green", "green"])

    world.gateways[0].set_cable("down")
    eventually(colours, 10, equals=["red", "red"])
    sidecar.process.wait_until(lambda: prometheus.query('ALERTS{alertname="KubeletDNATNoGateway"}'), 120)
