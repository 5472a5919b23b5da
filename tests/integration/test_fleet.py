"""`fleet` and the dashboard say what real packets say."""

import json
import math
import os
import random
from contextlib import contextmanager

from tests.lab import eventually
from tests.lab.mesh import PATIENCE
from tests.lab.prometheus import Prometheus, panels, queries
from tests.lab.routed import READ_PODS, RoutedSeed

SEED = int(os.environ.get("FLEET_SEED", 21))
TABLE = "Control planes"
# The probe looks so often, where our manifests make it 15 s.
PROBE = "--probe-period=1s"


@contextmanager
def dropping(host, hook, match):
    host.nft(f"table ip lab_fault {{ chain c {{ type filter hook {hook} priority 0; {match}; }}; }}\n")
    yield
    host.nft("delete table ip lab_fault\n")


@contextmanager
def no_udp(seed, tenant):
    with dropping(tenant.router, "forward", "meta l4proto udp drop"):
        yield


@contextmanager
def gateway_loses_the_nodes(seed, tenant):
    with dropping(tenant.gateways[0].host, "forward", "meta l4proto tcp reject with tcp reset"):
        yield


@contextmanager
def kubelet_dies(seed, tenant):
    tenant.workers[0].listeners.unlisten()
    yield
    tenant.workers[0].listeners.listen()


@contextmanager
def sidecar_dies(seed, tenant):
    (replica,) = tenant.replicas
    replica.agent.kill()
    replica.host.kubeletdnat("cleanup")  # wireguard-go would end with its container
    yield
    replica.start(PROBE)


@contextmanager
def node_has_a_bad_port(seed, tenant):
    seed.api.set_port(tenant.workers[0].name, 22)
    yield
    seed.api.set_port(tenant.workers[0].name, 10250)


@contextmanager
def router_is_cut_off(seed, tenant):
    seed.routers[0].set_cable("down")
    yield
    seed.routers[0].set_cable("up")


OUTAGES = [
    no_udp,
    gateway_loses_the_nodes,
    kubelet_dies,
    sidecar_dies,
    node_has_a_bad_port,
    router_is_cut_off,
]


def dashboard_rows(prometheus):
    """Each control plane's problem, as the table shows it."""
    table = panels()[TABLE]
    (words,) = table["fieldConfig"]["overrides"][0]["properties"][1]["value"]
    ranks = prometheus.ask(table["targets"][0]["expr"])
    return {labels["control_plane"]: words["options"][f"{rank:.0f}"]["text"] for labels, rank in ranks}


def test_fleet_and_the_dashboard_agree_with_real_packets_on_each_outage(lab, api):
    seed, dice = RoutedSeed(lab, api), random.Random(SEED)
    tenants = [seed.add_tenant(name) for name in ("one", "other")]
    tenants[0].replicas[0].use_socket()
    (router,), machines = seed.routers, [each for tenant in tenants for each in tenant.gateways]
    agents = [each.start() for each in (router, *machines)] + [
        each.replicas[0].start(PROBE) for each in tenants
    ]
    for agent in agents:
        agent.wait_ready()
    targets = {
        f"{each.replicas[0].address}:8090": {"namespace": each.name, "pod_name": "a"} for each in tenants
    }
    part = {"pod_label_app_kubernetes_io_name": "kubeletdnat-router"}
    targets[f"{router.address}:8090"] = {"namespace": "kubeletdnat", "pod_name": "router"} | part
    prometheus = Prometheus(seed.balancer.host, targets)

    def reaches_its_kubelet(tenant):
        (node,) = tenant.workers
        port = api.get_node(node.name)["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"]
        return tenant.replicas[0].caller.ask(node.address, port) == node.name

    def cut_off():
        return {each.name for each in tenants if not reaches_its_kubelet(each)}

    def views():
        """Whom fleet calls broken; whether its order and status, the table and the tile say the same."""
        result = seed.fleet("-o", "json")
        rows = json.loads(result.stdout)["controlPlanes"]
        broken = [row["name"] for row in rows if row["state"] == "broken"]
        problems = {row["name"]: row["problem"]["reason"] if row["problem"] else "none" for row in rows}
        return (
            set(broken),
            (result.returncode, [row["name"] for row in rows[: len(broken)]]) == (bool(broken), broken),
            problems == dashboard_rows(prometheus),
            prometheus.colour("Broken control planes") == ("red" if broken else "green"),
        )

    def agree_on(names):
        eventually(cut_off, PATIENCE, equals=names)
        eventually(views, PATIENCE, equals=(names, True, True, True))
        assert cut_off() == names

    agree_on(set())
    assert seed.fleet().stdout.splitlines()[1].split() == ["one", "ok", "1/1", "1/1", "1/1", "0.2.0"]
    eventually(lambda: prometheus.colour("Routers down"), equals="green")  # it may not be scraped yet
    for outage in dice.sample(OUTAGES, len(OUTAGES)):
        victim = dice.choice(tenants)
        with outage(seed, victim):
            if outage is router_is_cut_off:
                agree_on({"one", "other"})
                eventually(lambda: prometheus.colour("Routers down"), equals="red")
            else:
                agree_on({victim.name})
        agree_on(set())

    for expression in (each for each in queries() if "router" in each):
        assert any(math.isfinite(value) for _, value in prometheus.ask(expression)), expression
    assert router.host.run("promtool", "check", "metrics", input=router.agent.metrics().text).stderr == ""


def test_dead_hanging_and_starting_pods_are_told_apart(lab, api):
    seed = RoutedSeed(lab, api, routers=0)
    assert "No control plane's pod" in seed.fleet().stdout
    names = "well", "well", "dead", "hanging", "hanging", "rolling", "rolling", "new"
    _, _, dead, hanging, _, starting, _, new = seed.add_stand_ins(names)
    page = 'kubeletdnat_backend_info{role="control-plane"} 1\nkubeletdnat_build_info{version="\x1b[2J"} 1\n'
    seed.serve_stand_ins(page, dead=[dead, starting, new], hanging=[hanging])
    for name, address in (("rolling", starting), ("new", new)):
        unready = [{"type": "Ready", "status": "False"}]
        seed.set_pod_status("crowd", f"{name}-{address.replace('.', '-')}", conditions=unready)
    (evicted,) = seed.add_stand_ins(["well"])
    seed.set_pod_status("crowd", f"well-{evicted.replace('.', '-')}", phase="Failed")
    labels = {"kubeletdnat.io/run": "true", "app.kubernetes.io/name": "kubeletdnat-router"}
    seed.add_pod("kubeletdnat", "router", [dead], labels=labels)

    result = seed.fleet()
    assert [line.split()[:3] for line in result.stdout.splitlines()[1:-2]] == [
        ["crowd/dead", "broken", "0/1"],
        ["crowd/hanging", "broken", "1/2"],
        ["crowd/new", "broken", "0/1"],
        ["crowd/rolling", "ok", "1/2"],
        ["crowd/well", "ok", "2/2"],
    ]
    assert (result.returncode, "\x1b" in result.stdout) == (1, False)
    assert "its sidecar does not answer in time" in result.stdout

    refused = seed.fleet("--kubeconfig", api.kubeconfig("reader", READ_PODS))
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "grant a role that may get pods/proxy" in refused.stderr


def test_prometheus_names_a_control_plane_as_fleet_does(host):
    owners = {"kamaji-7d9f8b6c5": "7d9f8b6c5", "kmc-tenant": "", "": ""}
    targets = {
        f"127.0.0.{n}:9090": {
            "namespace": "a",
            "pod_controller_name": name,
            "pod_label_pod_template_hash": digest,
        }
        for n, (name, digest) in enumerate(owners.items(), 1)
    }
    prometheus = Prometheus(host, targets)
    eventually(lambda: set(dashboard_rows(prometheus)), equals={"a/kamaji", "a/kmc-tenant", "a"})
