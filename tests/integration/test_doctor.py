"""Each test breaks one step of a real path, and doctor must name that step first."""

import os
import re

import pytest

from tests.integration.files import fleet
from tests.integration.patient import (
    ACCESS,
    EXTERNAL,
    INTERNAL,
    WORKER,
    Diagnosis,
    Patient,
    bypass_the_tunnel_by_port,
    open_a_side_door,
)
from tests.lab import ACCESS_V4, ACCESS_V6, node
from tests.lab.addresses import POD, SEED, TUNNEL_POD
from tests.lab.programs import CHECKOUT, SCRIPTS

REPAIR = "kubeletdnat reconcile"
INTERNAL6 = "fd00:1::11"
DUAL_STACK = node("worker", [INTERNAL, INTERNAL6], EXTERNAL)
IPV6 = ["--node-access-network", ACCESS_V6]
NAT = "iptables-nft -t nat"


@pytest.fixture
def pod(pod, topology):
    topology.serve("worker", INTERNAL, INTERNAL6)
    return pod


@pytest.fixture
def gateway(topology):
    topology.serve("worker", INTERNAL, INTERNAL6)
    return lambda *flags, **options: Patient(topology.gateway, "--role", "gateway", *flags, **options)


def state_of(host):
    legacy = host.sh("cat /proc/net/ip_tables_names /proc/net/ip6_tables_names")
    routes = host.ip("route show table all")
    return host.writes(), sorted(legacy.split()), [line for line in routes.split("\n") if "fe80" not in line]


# A healthy path


def test_both_ends_of_a_healthy_path_pass_and_nothing_changes(topology, gateway, backend):
    options = *IPV6, "--backend", backend
    ends = (
        gateway(*options, nodes=[DUAL_STACK]),
        Patient(topology.control_plane, *options, nodes=[DUAL_STACK]),
    )
    assert topology.control_plane.ask(EXTERNAL) == "worker"
    before = [state_of(end.host) for end in ends]

    # `auto` looks at every backend.
    far, near = (end.doctor("worker", "--backend", "auto").finds_nothing() for end in ends)
    assert [state_of(end.host) for end in ends] == before
    assert bool(before[1][1]) == (backend == "iptables-legacy")
    assert near.steps["backend"]["detail"].startswith(f"{backend}: ")
    assert f"{INTERNAL}:10250, translated to {ACCESS}, through tun0" in near.steps["connect"]["detail"]
    assert "translated to fd00:254::11" in near.steps["connect"]["detail"]
    assert far.steps.keys() - near.steps.keys() == {"filters", "forwarding"}

    manual = "".join(
        (CHECKOUT / "docs" / page).read_text() for page in ("troubleshooting.md", "reference.md")
    )
    for name in (*far.steps, *near.steps, *near.document, *near.steps["api"]):
        assert f"`{name}`" in manual


def test_a_host_with_no_rules_is_told_so_in_text_and_stays_bare(pod):
    patient = Patient(pod, programmed=False)
    before = state_of(pod)
    result = pod.kubeletdnat("doctor", *patient.flags, check=False)
    assert (state_of(pod), pod.netfilter()) == (before, {})

    table, verdict = result.stdout.split("\n\n")
    assert result.returncode == 1
    assert [line.split()[:2] for line in table.splitlines()[3:5]] == [["ok", "node"], ["broken", "rule"]]
    first, remedy = verdict.splitlines()
    assert first.startswith(f"Broken at rule: {INTERNAL}:10250 of worker should go to {ACCESS}")
    assert REPAIR in remedy


def test_a_large_fleet_is_sampled_and_doctor_says_so(topology, pod):
    nodes = [node(f"node-{n}", f"10.1.{n // 200}.{n % 200 + 1}") for n in range(600)]
    topology.old_gateway.add(*(item["status"]["addresses"][0]["address"] for item in nodes))
    result = pod.kubeletdnat("doctor", *Patient(pod, nodes=nodes).flags)
    assert "of a sample of 200 translations" in result.stdout
    assert "reached 20 Ready nodes, a sample of 600\n" in result.stdout
    assert result.stdout.endswith("the Nodes come from a file\n\nNo step is broken.\n")


# Before the packet


def test_no_privileges(host):
    flags = Patient(host, programmed=False).flags
    drop = "setpriv", "--bounding-set=-net_admin", "--inh-caps=-net_admin"
    found = Diagnosis(host.run(*drop, SCRIPTS / "kubeletdnat", "doctor", *flags, "-o", "json", check=False))
    found.blames("privileges", "NET_ADMIN", "sidecar's container")
    assert [step["state"] for step in found.steps.values()].count("skipped") == len(found.steps) - 1


def test_an_unusable_backend(host):
    host.shim("iptables-nft-save", "echo 'Could not fetch rule set: Protocol not supported' >&2; exit 1")
    patient = Patient(host, "--backend", "iptables-nft", programmed=False)
    patient.doctor().blames("backend", "Protocol not supported", "--backend")


def test_an_api_server_that_is_down_or_refuses_us(api, pod):
    api.add_node("worker", INTERNAL)
    patient = Patient(pod, "--node-access-network", ACCESS_V4, "--kubeconfig", api.kubeconfig(), nodes=())
    for kubeconfig, detail, remedy in (
        (api.kubeconfig(server=f"https://{api.address}:6444"), "Connection refused", "is up"),
        (api.kubeconfig_for("expired-token"), "HTTP 401", "Renew"),
        (api.kubeconfig("nobody", rules=[]), "may list nodes", "role"),
    ):
        found = patient.doctor("worker", "--kubeconfig", kubeconfig).blames("api", detail, remedy)
        assert "gave up after" not in found.steps["api"]["detail"]
        assert [step for step in found.steps if found.steps[step]["state"] == "broken"] == ["api"]
        assert found.steps["interface"]["state"] == "ok"


# The node


def test_an_unknown_node(host):
    patient = Patient(host, programmed=False)
    patient.doctor("wroker").blames("node", "no Node named wroker", "Did you mean worker?")
    patient.doctor(EXTERNAL).blames("node", "no Node named", "`kubeletdnat doctor worker`")


def late(*addresses, **more):
    return node("late", *addresses, created="2025-01-01T00:00:00Z", **more)


TROUBLES = {
    "malformed": (
        {"metadata": {"name": "late"}, "status": {"addresses": 7}},
        [],
        "",
        "kubectl get node late",
    ),
    "no-address": (late("127.0.0.1"), [], "127.0.0.1", "--node-ip"),
    "too-many-addresses": (late("10.1.1.12", ["192.0.2.7"] * 1024), [], "1024", "late"),
    "no-target": (late((), "192.0.2.7"), [], "InternalIP", "--target-address-types"),
    "bad-port": (late("10.1.1.12", port=22), ["--allowed-port", "10250"], "22", "--allowed-port"),
    "clash": (late("10.2.1.11"), [], f"{ACCESS} is held by worker", "give late or worker another address"),
    "network-full": (late("10.1.1.12"), ["--on-clash", "reassign"], "free", "larger"),
    "address-taken": (late("10.1.1.12", EXTERNAL), [], "is held by worker", "reaches worker"),
    "protected": (late("10.1.1.12"), ["--tunnel-endpoint", "10.1.1.12:10250"], "VPN", "--node-ip"),
}


@pytest.mark.parametrize("reason", TROUBLES)
def test_a_node_that_gets_less_than_it_should(host, reason):
    troubled, flags, detail, remedy = TROUBLES[reason]
    patient = Patient(host, *flags, nodes=[WORKER, troubled], programmed=False)
    if reason == "network-full":
        patient.flags[patient.flags.index(ACCESS_V4)] = "10.254.0.1/32"
    found = patient.doctor("late").blames("node", detail, remedy)
    assert found.steps["node"]["detail"].startswith(f"late: {reason}: ")


def test_asked_about_all_a_dead_node_is_a_warning_and_a_ready_one_is_broken(pod):
    Patient(pod, nodes=[WORKER, late("10.2.1.11", ready=False)]).doctor().warns("node", "late: clash")
    patient = Patient(pod, nodes=[WORKER, late("10.2.1.11")], programmed=False)
    patient.doctor().blames("node", "late: clash", "--on-clash")


# Our rules

TAMPERINGS = {
    "element deleted": (
        "nftables",
        f"nft delete element inet kubeletdnat dnat4 '{{ {EXTERNAL} . 10250 }}'",
        ("rule", f"{EXTERNAL}:10250 of worker should go to {ACCESS}, but the kernel has no rule"),
    ),
    "rule edited": (
        "iptables-nft",
        f"{NAT} -R node-access-dnat 1 -d {INTERNAL} -p tcp --dport 10250 -j DNAT --to 10.254.9.9:10250",
        ("rule", "the kernel sends it to 10.254.9.9"),
    ),
    "jump deleted": (
        "iptables-legacy",
        "iptables-legacy -t nat -D OUTPUT -j node-access-dnat",
        ("jump", "-A OUTPUT -j node-access-dnat"),
    ),
    "lookup deleted": ("nftables", "nft flush chain inet kubeletdnat translate", ("jump", "@dnat4")),
    "masquerade deleted": ("iptables-nft", f"{NAT} -F POSTROUTING", ("masquerade", "-o tun0 -j MASQUERADE")),
    "masquerade flushed": (
        "nftables",
        "nft flush chain inet kubeletdnat hide",
        ("masquerade", "no way back"),
    ),
    "stranger in our chain": (
        "iptables-nft",
        f"{NAT} -I node-access-dnat -j RETURN",
        ("foreign-rules", "-A node-access-dnat -j RETURN"),
    ),
}


@pytest.mark.parametrize("name", TAMPERINGS)
def test_our_rules_tampered_with(pod, name):
    backend, command, (step, detail) = TAMPERINGS[name]
    patient = Patient(pod, "--backend", backend)
    pod.sh(command)
    assert {pod.ask(INTERNAL), pod.ask(EXTERNAL)} != {"worker"}
    patient.doctor("worker").blames(step, detail, REPAIR)


def test_a_jump_deleted_inside_the_tree(pod):
    patient = Patient(pod, "--backend", "iptables-nft", "--max-chain-rules", "8", nodes=[WORKER, *fleet(40)])
    (jump,) = re.findall(r"^-A (KDNAT\S+ -d 10\.1\.1\.0/24 .*)", pod.netfilter()["iptables-nft"], re.M)
    pod.sh(f"{NAT} -D {jump}")
    assert pod.ask(INTERNAL) is None
    patient.doctor("worker").blames("rule", "the jump to the chain for 10.1.1.0/24 is missing", REPAIR)


def test_a_rule_for_a_deleted_node_is_a_warning(pod):
    Patient(pod, nodes=[WORKER, late("10.1.1.12")])
    Patient(pod, programmed=False).doctor().warns("rule", "10.1.1.12:10250, which no Node has")


# Other people's rules. test_doctor_foreign.py has many more kinds.


def native(heading, rule):
    return f"nft 'table inet theirs {{ chain c {{ type {heading}; {rule}; }}; }}'"


TO_KUBELET = "-p tcp --dport 10250"
RIVALS = {
    "accept in our variant": (
        f"{NAT} -I OUTPUT -d 10.0.0.0/8 -j ACCEPT",
        "skip our translation: iptables-nft",
    ),
    "dnat in our variant": (f"{NAT} -I OUTPUT {TO_KUBELET} -j DNAT --to {SEED}", f"--to-destination {SEED}"),
    "redirect in the other variant": (
        f"iptables-legacy -t nat -A OUTPUT {TO_KUBELET} -j REDIRECT --to-ports 15001",
        "ahead of our rule: iptables-legacy -t nat -A OUTPUT",
    ),
    "redirect by owner": (
        f"{NAT} -I OUTPUT -p tcp -m owner ! --uid-owner 1337 -j REDIRECT --to-ports 10250",
        "! --uid-owner 1337",
    ),
    "native dnat": (
        native("nat hook output priority -120", f"tcp dport 10250 dnat ip to {SEED}"),
        "`dnat` at handle 2 of nftables chain inet theirs c",
    ),
    "drop": (f"iptables-legacy -A OUTPUT -d {ACCESS_V4} -j DROP", f"blocks connections to {INTERNAL}:10250"),
}


@pytest.mark.parametrize("name", RIVALS)
def test_another_programs_rule_gets_there_first(lab, pod, name):
    command, detail = RIVALS[name]
    patient = Patient(pod, "--backend", "iptables-nft")
    lab.listeners(pod, "proxy")
    pod.sh(command)
    assert pod.ask(INTERNAL) != "worker"
    patient.doctor("worker").blames("foreign-rules", detail, "narrow that rule")


def test_a_rule_that_depends_on_who_connects_is_a_warning(pod):
    patient = Patient(pod, "--backend", "iptables-nft")
    pod.sh(f"{NAT} -I OUTPUT -p tcp -m owner ! --uid-owner {os.getuid()} -j REDIRECT --to-ports 15001")
    patient.doctor("worker").warns("foreign-rules", "may redirect connections")


# The interface and the routes


def test_no_interface(topology, pod):
    patient = Patient(pod)
    topology.tunnel.delete()
    patient.doctor().blames("interface", "there is no interface tun0", "VPN is not connected")
    pod.ip("tuntap add name ovpn0 mode tun")
    patient.doctor().blames("interface", "there is no interface tun0", "--vpn-interface ovpn0")


def test_an_interface_that_is_down(topology, pod):
    patient = Patient(pod)
    topology.gateway.ip("link set dev tun0 down")
    patient.doctor().blames("interface", "tun0 has no carrier", "VPN is not connected")
    topology.tunnel.down()
    patient.doctor().blames("interface", "tun0 is down", "VPN is not connected")


MISROUTINGS = {
    "route deleted": (
        f"route delete {ACCESS_V4} dev tun0",
        ("routes", f"{ACCESS_V4} is not routed into tun0", REPAIR),
    ),
    "blackhole": (
        "route add blackhole 10.254.1.0/24",
        ("routes", "refused by the route for 10.254.1.0/24", "Delete that route"),
    ),
    "policy routing": (
        f"route add default dev eth0 table 100\nrule add to {ACCESS_V4} lookup 100",
        ("routes", f"{ACCESS} leaves by eth0, although the main table", "`ip rule`"),
    ),
    "local network": (
        "address add 10.254.1.200/24 dev eth0",
        ("overlap", f"{ACCESS} lies in 10.254.1.0/24 on eth0", "--node-access-network"),
    ),
}


@pytest.mark.parametrize("name", MISROUTINGS)
def test_the_access_address_misses_the_tunnel(pod, name):
    commands, finding = MISROUTINGS[name]
    patient = Patient(pod)
    pod.ip(commands)
    assert pod.ask(INTERNAL) is None
    patient.doctor().blames(*finding)


def test_an_overlap_that_does_no_harm_yet_is_a_warning(pod):
    patient = Patient(pod)
    pod.ip("address add 10.1.1.200/24 dev eth0")
    patient.doctor().warns("overlap", f"{INTERNAL} also lies in 10.1.1.0/24 on eth0")
    pod.ip("address add 10.254.200.1/24 dev eth0")
    patient.doctor().warns("overlap", f"{ACCESS_V4} overlaps 10.254.200.0/24 on eth0")


def test_a_refused_route(pod):
    found = Patient(pod).doctor("--route", "100.127.0.0/16")
    found.blames("routes", f"would capture the default gateway at {SEED}", "--route")


def test_ipv6_with_no_route_to_the_node_and_then_no_address(topology, pod):
    topology.tunnel.push()
    patient = Patient(pod, *IPV6, "--no-routes", nodes=[DUAL_STACK])
    assert (pod.ask(INTERNAL), pod.ask(INTERNAL6)) == ("worker", None)
    patient.doctor().blames("routes", f"{INTERNAL6} has no route", "--no-routes")
    pod.ip(f"address delete {TUNNEL_POD[1]}/64 dev tun0")
    patient.doctor().blames("interface", "tun0 has no IPv6 address", "VPN's server")


# The far side


def test_a_dead_far_end(topology, pod):
    patient = Patient(pod)
    topology.gateway.forward(False)
    detail = f"worker: no answer from {INTERNAL}:10250, translated to {ACCESS}, through tun0"
    patient.doctor().blames("connect", detail, "`kubeletdnat doctor worker` on the gateway")


def test_a_kubelet_that_does_not_listen(topology, pod):
    patient = Patient(pod)
    topology.listeners.unlisten(10250)
    patient.doctor().blames("connect", "refuses the connection", "kubelet on worker runs and listens")


def test_the_tunnel_is_dead_but_the_kubelet_answers_by_another_way(lab, topology, pod):
    patient = Patient(pod, "--no-routes")
    topology.tunnel.push()
    topology.gateway.forward(False)
    open_a_side_door(lab, topology)

    bypass_the_tunnel_by_port(pod)
    assert pod.ask(INTERNAL) == "side door"
    patient.doctor().blames("connect", f"answers, but by the wrong path: it left from {POD}", "`ip rule`")

    topology.tunnel.delete()
    found = patient.doctor().blames("interface", "no interface", "VPN")
    assert "answers, but by the wrong path: it left by eth0, not tun0" in found.steps["connect"]["detail"]

    pod.nft("delete table inet kubeletdnat\n")
    found = patient.doctor().blames("rule", "no rule", REPAIR)
    assert "answers, but by the wrong path: it was not translated" in found.steps["connect"]["detail"]


# The gateway

GATEWAY_FAULTS = {
    "jump": ("iptables-nft", f"{NAT} -F PREROUTING", "packets from tun0 miss our rules", REPAIR),
    "masquerade": ("iptables-nft", f"{NAT} -F POSTROUTING", "-hide", REPAIR),
    "filters": ("nftables", "nft flush chain inet kubeletdnat relay", "clamp TCP to MTU 1280", REPAIR),
    "foreign-rules": ("nftables", "iptables-nft -P FORWARD DROP", "-P FORWARD DROP", "Add a rule"),
    "forwarding": ("nftables", "echo 0 > /proc/sys/net/ipv4/ip_forward", "ip_forward is 0", "turns it on"),
    "routes": ("nftables", "ip route add 10.1.0.0/16 dev tun0", "back into the tunnel", "VPN pushes"),
}


@pytest.mark.parametrize("step", GATEWAY_FAULTS)
def test_a_broken_gateway(gateway, step):
    backend, command, detail, remedy = GATEWAY_FAULTS[step]
    patient = gateway("--backend", backend)
    patient.host.sh(command)
    patient.doctor().blames(step, detail, remedy)
