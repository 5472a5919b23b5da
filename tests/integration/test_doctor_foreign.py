"""Other people's rules, judged by us and then by the kernel. The two must agree."""

from ipaddress import ip_address

import pytest

from chains.addresses import Destination
from chains.foreign import survey, tables
from chains.ruleset import OutboundFrame
from tests.integration.patient import ACCESS, INTERNAL, Patient
from tests.lab import ACCESS_V4
from tests.lab.addresses import POD, SEED

FRAME = OutboundFrame("node-access-dnat", "tun0", (4,))
TRIP = survey.Trip(Destination(ip_address(INTERNAL), 10250), ip_address(ACCESS), ip_address(POD), "eth0")
KUBELET = "-p tcp --dport 10250"

# A table, and lines for iptables-restore. The chains `a` and `b` are there to use.
HARMFUL = [
    ("filter", f"-A OUTPUT -d {ACCESS} -j DROP"),
    ("filter", "-A OUTPUT -p tcp -m multiport --dports 22,10000:11000 -j REJECT"),
    ("filter", f"-A OUTPUT -s {POD} -m iprange --dst-range 10.254.0.0-10.254.9.9 -p tcp --syn -j REJECT"),
    ("filter", '-A OUTPUT -j a\n-A a -m comment --comment "-j ACCEPT" -j b\n-A b -o eth+ -j REJECT'),
    ("filter", "-A OUTPUT -j a\n-A a -g b\n-A a -j ACCEPT\n-A OUTPUT -j REJECT"),
    ("filter", "-A OUTPUT -j RETURN\n-A OUTPUT -j ACCEPT\n-P OUTPUT DROP"),
    ("filter", "-A OUTPUT -m mark --mark 1 -j DROP\n-A OUTPUT -m conntrack --ctstate DNAT -j REJECT"),
    ("filter", "-A INPUT -i tun0 -j DROP"),
    ("mangle", f"-A OUTPUT -d {INTERNAL} -j DROP"),
    ("mangle", "-A POSTROUTING -o tun0 -j DROP"),
    ("raw", f"-A OUTPUT {KUBELET} -j CT --notrack"),
]
HARMLESS = [
    ("filter", f"-A OUTPUT -d {INTERNAL} -j DROP"),  # translated by then
    ("mangle", f"-A OUTPUT -d {ACCESS} -j DROP"),  # not yet translated
    ("filter", "-A OUTPUT -o tun0 -j DROP"),  # this hook still sees eth0
    ("filter", "-A OUTPUT -p udp --dport 10250 -j DROP\n-A OUTPUT -p tcp --dport 10251:10260 -j DROP"),
    ("filter", f"-A OUTPUT ! -d {ACCESS_V4} -j DROP\n-A OUTPUT -s 203.0.113.0/24 -j DROP"),
    ("filter", f"-A OUTPUT {KUBELET} -j ACCEPT\n-P OUTPUT DROP"),
    ("filter", "-A OUTPUT -g a\n-A OUTPUT -j DROP\n-A b -j DROP"),
    ("filter", "-A OUTPUT -j a\n-A a -j RETURN\n-A a -j DROP"),
    ("filter", '-A OUTPUT -m comment --comment "x -j DROP" -j MARK --set-mark 1'),
    (
        "filter",
        "-A OUTPUT -p tcp ! --syn -m state --state NEW -j DROP\n-A OUTPUT -m state --state INVALID -j DROP",
    ),
    ("filter", "-A INPUT -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT\n-P INPUT DROP"),
    ("filter", f"-A INPUT {KUBELET} -j DROP\n-P FORWARD DROP"),
    ("nat", f"-I OUTPUT -d {INTERNAL} -p tcp --dport 443 -j DNAT --to {SEED}"),
    ("nat", "-I OUTPUT -m addrtype --dst-type LOCAL -j a\n-A a -p tcp --dport 80 -j REDIRECT"),
    ("nat", f"-I PREROUTING {KUBELET} -j REDIRECT"),
    ("nat", f"-I POSTROUTING -o eth0 -j SNAT --to {POD}\n-I POSTROUTING -j MASQUERADE"),
]
# These matter only in the chain that we share.
AHEAD = [
    ("nat", "-I OUTPUT -j ACCEPT"),
    ("nat", f"-I OUTPUT {KUBELET} -j RETURN"),
    ("nat", "-I OUTPUT -g a"),
    ("nat", "-I POSTROUTING -o tun+ -j ACCEPT"),
]
REDIRECT_AHEAD = "nat", f"-I OUTPUT -j a\n-A a {KUBELET} -j REDIRECT"
REDIRECT_BEHIND = "nat", f"-A OUTPUT {KUBELET} -j REDIRECT"

FILTER, EARLY_NAT = "type filter hook output priority 0;", "type nat hook output priority -120;"
NODES = f"set nodes {{ type ipv4_addr; flags interval; elements = {{ {ACCESS_V4}, 1.1.1.1-1.1.1.9 }}; }};"
# The body of a table.
HARMFUL_NATIVE = [
    f"chain c {{ {FILTER} policy drop; udp dport 53 accept; }}",
    f"{NODES} chain c {{ {FILTER} ip daddr @nodes tcp dport {{ 22, 10000-11000 }} counter reject; }}",
    f"chain d {{ reject; }}; chain c {{ {FILTER} ct state vmap {{ established : accept, new : jump d }}; }}",
    f"chain c {{ {FILTER} ip daddr . th dport {{ {ACCESS} . 10250 }} tcp flags syn reject; }}",
    f"chain c {{ {EARLY_NAT} meta l4proto tcp redirect; }}",
    f"chain c {{ {EARLY_NAT} dnat ip to ip daddr map {{ {INTERNAL} : {SEED} }}; }}",
    "chain c { type filter hook output priority raw; tcp dport 10250 notrack; }",
    'chain c { type filter hook input priority 0; iifname "tun*" drop; }',
]
HARMLESS_NATIVE = [
    f"flags dormant; chain c {{ {FILTER} drop; }}",
    f"chain c {{ {FILTER} policy drop; ct status dnat accept; }}",
    f"{NODES} chain c {{ {FILTER} ip daddr != @nodes drop; ip6 daddr != ::1 drop; udp dport != 53 drop; }}",
    f"chain c {{ {FILTER} ct state new tcp flags & (syn | ack) != syn drop; }}; chain unused {{ drop; }}",
    f"chain d {{ }}; chain c {{ {FILTER} goto d; drop; }}",
    f"chain c {{ {EARLY_NAT} accept; }}",
    f"chain c {{ {EARLY_NAT} dnat ip to ip daddr map {{ 10.1.1.12 : {SEED} }}; dnat ip6 to fd00::1; }}",
    "chain c { type nat hook output priority -90; meta l4proto tcp redirect; }",
]


@pytest.fixture
def trial(topology, pod):
    topology.serve("worker", INTERNAL)

    def trial(backend, is_harmful, rules):
        with pod.enter():
            chains, faults = tables.read(FRAME)
        found = list(survey.obstacles(chains, TRIP, FRAME, backend))
        # The kernel answers a SYN at once or never, so only a success needs patience.
        assert (pod.ask(INTERNAL, timeout=0.05 if is_harmful else 5) != "worker") == is_harmful, rules
        assert [obstacle.surely_matches for obstacle in found] == [True] * is_harmful, rules
        assert not faults

    return trial


@pytest.mark.parametrize(("backend", "variant"), [("nftables", "nft"), ("iptables-legacy", "legacy")])
def test_iptables_rules(pod, trial, backend, variant):
    Patient(pod, "--backend", backend)
    is_shared = backend != "nftables"
    cases = dict.fromkeys(HARMFUL, True) | dict.fromkeys([*HARMLESS, REDIRECT_BEHIND], False)
    cases |= dict.fromkeys([*AHEAD, REDIRECT_AHEAD], is_shared)
    restore = f"iptables-{variant}-restore"
    clean = {table: pod.sh(f"iptables-{variant}-save -t {table}") for table, _ in set(cases)}
    for (table, lines), is_harmful in cases.items():
        pod.run(restore, "--noflush", input=f"*{table}\n:a -\n:b -\n{lines}\nCOMMIT\n")
        trial(backend, is_harmful, lines)
        pod.run(restore, input=clean[table])


def test_an_accept_in_the_other_variant_hides_nothing(pod, trial):
    Patient(pod, "--backend", "iptables-nft")
    pod.sh("iptables-legacy -t nat -I OUTPUT -j ACCEPT")
    trial("iptables-nft", False, "ACCEPT")


def test_native_rules(pod, trial):
    Patient(pod, "--backend", "nftables")
    for body in HARMFUL_NATIVE + HARMLESS_NATIVE:
        pod.nft(f"table inet theirs {{ {body}; }}\n")
        trial("nftables", body in HARMFUL_NATIVE, body)
        pod.nft("delete table inet theirs\n")


def test_native_rules_in_a_table_that_iptables_cannot_read(pod, trial):
    Patient(pod, "--backend", "nftables")
    pod.nft(f"table ip filter {{ {NODES} chain c {{ {FILTER} ip daddr @nodes reject; }}; }}\n")
    trial("nftables", True, "ip filter")


def test_a_table_that_its_program_owns(pod, trial):
    Patient(pod, "--backend", "nftables")
    table = f"table inet owned {{ flags owner; chain c {{ {FILTER} reject; }}; }}"
    owner = pod.spawn("sh", "-c", f"(echo 'add {table}'; echo 'list tables'; sleep 60) | nft -i")
    owner.wait_for_output("table inet owned\n")
    trial("nftables", True, table)


def test_a_table_that_cannot_be_read_is_a_warning(topology, pod):
    topology.serve("worker", INTERNAL)
    patient = Patient(pod)
    pod.sh("iptables-legacy -A INPUT -j ACCEPT")
    pod.shim("iptables-legacy-save", "echo 'Permission denied' >&2; exit 1")
    patient.doctor().warns("foreign-rules", "could not be read: iptables-legacy-save failed")
