"""Doctor, `plan` and `status` with remote networks, where the seed answers for the very same addresses."""

import json

import pytest

from tests.integration.patient import EXTERNAL, INTERNAL, Patient
from tests.lab import LAYOUTS
from tests.lab.nodes import node

SERVICES, SERVICES6 = "10.96.0.0/12", "fd00:96::/108"
REMOTE = ["--remote-network", f"{SERVICES},{SERVICES6}"]
WEBHOOK, TRANSIT, DATABASE = "10.100.0.20", "250.100.0.20", "10.96.0.30"
TARGET, TARGET6 = f"{WEBHOOK}:443", "[fd00:96::20]:443"
REPAIR = "kubeletdnat reconcile"


@pytest.fixture
def ends(lab, topology):
    """Programs the control plane and the gateway, and gives them in that order."""
    seed = lab.listeners(topology.seed, "seed")
    topology.serve("worker", INTERNAL)
    topology.listeners.register("hosted", WEBHOOK)
    for port in (443, 2379, 5432):
        seed.listen(port)
        topology.listeners.listen(port)
    topology.seed.ip("\n".join(f"address add {each} dev lo" for each in (WEBHOOK, TRANSIT, DATABASE)))

    def program(*flags, **options):
        far = Patient(topology.gateway, "--role", "gateway", *flags, **options)
        return Patient(topology.control_plane, *flags, **options), far

    return program


@pytest.mark.parametrize("backend", LAYOUTS)
def test_both_ends_follow_an_address_and_name_each_lost_rule(ends, backend):
    near, far = ends(*REMOTE, "--backend", backend)
    assert near.host.ask(WEBHOOK, 443) == "hosted"
    found = near.doctor(TARGET).finds_nothing()
    assert (found.document["node"], found.document["target"]) == (None, TARGET)
    assert f"translated to {TRANSIT}, through tun0" in found.steps["connect"]["detail"]
    # IPv6 has no default route here, so the remote network itself has one of ours.
    assert "translated to fc00:96::20" in near.doctor(TARGET6).finds_nothing().steps["connect"]["detail"]
    assert far.doctor(f"{TRANSIT}:443").finds_nothing().steps["connect"]["detail"] == f"connected to {TARGET}"

    def delete(host, table, pattern):
        if backend == "nftables":
            lines = host.run(
                "nft", "-a", "list", "chain", "inet", "kubeletdnat", table[0]
            ).stdout.splitlines()
            handle = next(line for line in lines if pattern[0] in line).split()[-1]
            host.nft(f"delete rule inet kubeletdnat {table[0]} handle {handle}\n")
        else:
            rule = next(
                line for line in host.sh(f"{backend} -t {table[1]} -S").splitlines() if pattern[1] in line
            )
            host.sh(f"{backend} -t {table[1]} -D {rule[3:]}")

    delete(near.host, ("confine", "mangle"), ("250.96", "-d 250.96"))
    near.doctor(TARGET).blames("filters", "confine remote networks to tun0", REPAIR)
    delete(near.host, ("translate", "nat"), ("2379", "2379"))
    assert near.host.ask(WEBHOOK, 2379) == "hosted"
    near.doctor().blames("remote-networks", "should stay local", REPAIR)
    for end in (far, near):
        delete(end.host, ("translate", "nat"), ("dnat ip prefix", "NETMAP"))
        found = end.doctor(TARGET).blames("remote-networks", "is not translated", REPAIR)
    assert near.host.ask(WEBHOOK, 443) is None  # it is refused, and the seed does not answer
    assert "refuses the connection" in found.steps["connect"]["detail"]
    delete(near.host, ("translate", "nat"), ("10.96.0.0/12 tcp sport", "--sport"))
    assert near.host.ask(WEBHOOK, 443) == "seed"
    assert "answers, but by the wrong path" in near.doctor(TARGET).steps["connect"]["detail"]


def test_a_seed_pod_that_answers_is_no_success_and_the_missing_flag_is_named(topology, ends):
    near, far = ends()
    assert near.host.ask(WEBHOOK, 443) == "seed"
    near.doctor(TARGET).blames("target", "leaves by eth0", "`--remote-network CIDR` at both ends")
    near.doctor(f"{INTERNAL}:443").blames("target", "no --remote-network", "--remote-network NODE_CIDR")

    near = Patient(near.host, *REMOTE)
    assert near.host.ask(WEBHOOK, 443) is None
    near.doctor(TARGET).blames("connect", TARGET, f"`kubeletdnat doctor {TARGET}` on the gateway")
    far.doctor(TARGET).blames("target", "we do not relay it", "--remote-network")


def test_a_route_that_the_vpn_pushes_and_an_extra_port_need_no_remote_network(topology, ends):
    near, far = ends("--extra-port", "443")
    Patient(far.host, "--role", "gateway", "--extra-port", "443", "--route", SERVICES)
    topology.let_through(SERVICES)
    topology.tunnel.push(SERVICES)
    assert near.host.ask(WEBHOOK, 443) == "hosted"
    assert near.doctor(TARGET).steps["connect"]["detail"] == f"connected to {TARGET}, through tun0"
    found = near.doctor(f"{INTERNAL}:443").finds_nothing()
    assert "is a port of worker" in found.steps["target"]["detail"]
    far.doctor(f"{INTERNAL}:443", "--route", SERVICES).finds_nothing()


def test_a_kubelets_address_leads_to_its_node(topology, ends):
    for end in ends(*REMOTE):
        found = end.doctor(f"{EXTERNAL}:10250").finds_nothing()
        assert found.document["node"] == "worker"
        assert found.steps["target"]["detail"].endswith("is the kubelet of worker")
    topology.listeners.unlisten(10250)
    end.doctor("10.254.1.11:10250").blames("connect", "worker", "kubelet on worker")


def test_what_is_kept_local_or_would_be_captured_is_named_by_each_command(topology, ends):
    near, _ = ends(*REMOTE, "--keep-local", f"{DATABASE}:443")
    topology.listeners.listen(5432)
    with near.host.stream(DATABASE, 5432):
        near.host.sh("conntrack --flush")  # now it looks like one from before our rules
        near.doctor().warns("remote-networks", f"the open connection to {DATABASE}:5432")
        text, document = (
            near.host.kubeletdnat("plan", *near.flags, "-o", o).stdout for o in ("text", "json")
        )
    for words in (f"{SERVICES} by 250.96.0.0/12", "kept local: :2379", f"add --keep-local {DATABASE}:5432"):
        assert words in text
    plan = json.loads(document)
    assert (plan["changed"], plan["capturedConnections"]) == (False, [{"address": DATABASE, "port": 5432}])
    assert {"network": f"{DATABASE}/32", "port": 443} in plan["keptLocal"]

    assert near.host.ask(DATABASE, 443) == "seed"
    near.doctor(f"{DATABASE}:443").warns("target", f"is kept local by {DATABASE}:443")
    near.doctor(f"{DATABASE}:53").blames("connect", "refuses", "look in the seed")

    more = ["--remote-network", "10.244.0.0/16", "--keep-local", f"{DATABASE}:443"]
    status = json.loads(near.status(*more, "-o", "json"))
    programmed = {each["network"]: each["programmed"] for each in status["remoteNetworks"]}
    assert programmed == {SERVICES: True, SERVICES6: True, "10.244.0.0/16": False}
    rows = [line.split() for line in near.status().splitlines()]
    assert [SERVICES, "250.96.0.0/12", "yes"] in rows
    assert ["Kept", "local:", ":53,", ":2379,", f"{DATABASE}:443"] in rows


def test_routes_and_other_programs_rules_that_take_the_connection(topology, ends):
    near, far = ends(*REMOTE)

    def blames(end, do, undo, *arguments, words):
        end.host.sh(do)
        assert near.host.ask(WEBHOOK, 443, 0.2) != "hosted"
        end.doctor(*arguments).blames(*words)
        end.host.sh(undo)

    def theirs(chain):
        return f"nft 'table ip theirs {{ chain c {{ {chain}; }}; }}'", "nft delete table ip theirs"

    def ip(text):
        return f"ip {text.format('add')}", f"ip {text.format('delete')}"

    redirect = f"type nat hook output priority -120; ip daddr {WEBHOOK} dnat to {DATABASE}"
    blames(near, *theirs(redirect), TARGET, words=("foreign-rules", f"redirects connections to {TARGET}", ""))
    drop = f"type filter hook forward priority 0; ip daddr {SERVICES} drop"
    blames(far, *theirs(drop), words=("foreign-rules", "blocks connections to 250.96.", "Delete"))
    blames(near, *ip("route {} 250.100.0.0/24 dev eth0"), words=("routes", "overlaps the local", "transit"))
    by_port = ip("rule {} to 250.0.0.0/8 ipproto tcp dport 443 prohibit")
    blames(near, *by_port, TARGET, words=("routes", f"transit address {TRANSIT}", "ip rule"))
    blames(far, *ip(f"route {{}} {SERVICES} dev tun0"), words=("routes", "back into the tunnel", "pushes"))
    assert near.host.ask(WEBHOOK, 443) == "hosted"
    for end in (near, far):
        end.doctor().finds_nothing()


def test_a_gateway_on_a_nodes_own_address_is_told_that_it_cannot_reach_cluster_ips(topology):
    far = Patient(topology.gateway, "--role", "gateway", *REMOTE, nodes=[node("host", "10.1.1.9")])
    assert far.doctor(TARGET6).steps["remote-networks"]["state"] == "ok"
    topology.gateway.ip("address add 10.1.1.9 dev eth0")
    found = far.doctor(TARGET6)
    assert "host's network of host, so it cannot reach ClusterIPs" in found.steps["remote-networks"]["detail"]
