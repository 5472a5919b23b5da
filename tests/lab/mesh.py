"""Nodes and control-plane replicas on one underlay, some behind NAT, for the product to join into a mesh."""

import base64
import hashlib
import itertools
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from .addresses import ACCESS_V4, ACCESS_V6
from .apiserver import ApiServer
from .egress import EgressSocket
from .host import Argument, Environment, Host
from .lab import Lab
from .links import Switch, link
from .listeners import Caller
from .nodes import Object, node
from .product import Sidecar
from .programs import find
from .rbac import READ_NODES
from .waiting import eventually

INTERFACE = "clusternet"
KEY_FILE = "/var/lib/kubeletdnat/wireguard.key"
KEY, ENDPOINT = "kubeletdnat.io/public-key", "kubeletdnat.io/endpoint"
LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases"
BOARDS = {"control-plane": "kubeletdnat-replicas", "gateway": "kubeletdnat-gateways"}
# WireGuard repeats a handshake that came too early only after five seconds.
PATIENCE = 60

_ON_LEASES = {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"]}
RIGHTS = {
    "node": [
        {"apiGroups": [""], "resources": ["nodes"], "verbs": ["list", "watch", "patch"]},
        {**_ON_LEASES, "verbs": ["list", "watch"]},
    ],
    "control-plane": [*READ_NODES, {**_ON_LEASES, "verbs": ["list", "watch", "create", "update", "delete"]}],
}
RIGHTS["gateway"] = RIGHTS["control-plane"]
RIGHTS_WITHOUT_BOARDS = dict(RIGHTS)


def _on_boards(verbs: str, *names: str) -> Object:
    policies = {"apiGroups": ["admissionregistration.k8s.io"], "resources": ["validatingadmissionpolicies"]}
    return {**policies, "resourceNames": names, "verbs": verbs.split()}


RIGHTS["node"] = [*RIGHTS["node"], _on_boards("list watch", BOARDS["control-plane"])]
RIGHTS |= {
    role: [*RIGHTS[role], _on_boards("list watch", *BOARDS.values()), _on_boards("patch create", own)]
    for role, own in BOARDS.items()
}

_NAT = """
table ip lab_nat {
    chain leaving { type nat hook postrouting priority srcnat; oifname "eth0" masquerade; }
    chain passing { type filter hook forward priority filter; iifname "eth0" ct state new drop; }
    chain arriving { type filter hook input priority filter; iifname "eth0" ct state new drop; }
}
"""

# Notes each call's arguments, and the peers that its input names.
_WATCHED_WG = """
echo "$*" >> {calls}
[ "$1" = addconf ] || exec {wg} "$@"
input=$(cat)
echo "$input" | grep ^PublicKey= >> {calls}
echo "$input" | {wg} "$@"
"""


def made_up_key(seed: object) -> str:
    return base64.b64encode(hashlib.sha256(str(seed).encode()).digest()).decode()


class Segment(NamedTuple):
    """An Ethernet segment. Its router is number 1."""

    switch: Switch
    prefixes: tuple[str, str]  # IPv4 and IPv6, to which a number is added
    outside: str = ""  # the address of its NAT

    def addresses(self, number: int) -> list[str]:
        return [f"{prefix}{number}" for prefix in self.prefixes]

    def plug(self, host: Host, number: int) -> str:
        port = self.switch.plug(host, *_on_link(self.addresses(number)))
        host.ip("\n".join(f"route add default via {router}" for router in self.addresses(1)))
        return port


class WgPeer(NamedTuple):
    endpoint: str
    allowed: set[str]
    handshake: int


class Task(NamedTuple):
    """A process, by its number inside its host."""

    pid: int
    name: str
    state: str
    command: str


class Machine:
    """A host that takes part in the mesh."""

    role: str
    agent: Sidecar

    def __init__(self, mesh: "Mesh", name: str, segment: Segment, number: int) -> None:
        self.mesh, self.name, self.segment, self.number = mesh, name, segment, number
        self.host = host = mesh.lab.host(name)
        host.run("mount", "-n", "-t", "tmpfs", "tmpfs", "/var/lib")
        self._port = segment.plug(host, number)
        self.addresses = mesh.in_use(segment.addresses(number))
        self.address = self.addresses[0]
        self.listeners = mesh.lab.listeners(host, name)
        self.extra_flags: list[Argument] = []
        self._calls = host.directory / "wg-calls"
        if mesh.api and mesh.api.host is not host:
            mesh.api.connect(host)

    # The product

    @property
    def flags(self) -> list[Argument]:
        return [*self.mesh.flags(self.role), *self.extra_flags]

    def start(self, *more: Argument, env: Environment | None = None) -> Sidecar:
        self.agent = self.host.sidecar(*self.flags, *more, env=env)
        return self.agent

    def command(self, name: str, *more: Argument, check: bool = True) -> str:
        return self.host.kubeletdnat(name, *self.flags, *more, check=check, timeout=600).stdout

    # Its WireGuard, seen without the product

    def wg(self, *args: Argument, input: str | None = None) -> str:
        return self.host.run(find("wg"), *args, input=input).stdout.strip()

    @property
    def key(self) -> str:
        return self.wg("show", INTERFACE, "public-key")

    @cached_property
    def known_key(self) -> str:
        """Its key when first asked, which needs no living WireGuard afterwards."""
        return self.key

    def peers(self) -> dict[str, WgPeer]:
        rows = (line.split("\t") for line in self.wg("show", INTERFACE, "dump").splitlines()[1:])
        return {row[0]: WgPeer(row[2], set(row[3].split(",")) - {"(none)"}, int(row[4])) for row in rows}

    def allowed(self) -> dict[str, set[str]]:
        return {key: peer.allowed for key, peer in self.peers().items()}

    def tunnel_addresses(self) -> list[str]:
        listing = self.host.ip(f"address show dev {INTERFACE} scope global").splitlines()
        return [line.split()[1].partition("/")[0] for line in listing if line.lstrip().startswith("inet")]

    def record_wg(self) -> None:
        """Only on demand, since it costs a shell for each call."""
        self._calls.touch()
        self.host.shim("wg", _WATCHED_WG.format(calls=self._calls, wg=find("wg")))

    def wg_calls(self) -> list[str]:
        """Since `record_wg`."""
        return self._calls.read_text().splitlines()

    def wg_writes(self) -> list[str]:
        return [call for call in self.wg_calls() if not call.startswith(("show", "pubkey"))]

    # The machine

    def tasks(self) -> list[Task]:
        found = []
        for folder in self.host.file("/proc").glob("[0-9]*"):
            try:
                name, _, rest = (folder / "stat").read_text().partition("(")[2].rpartition(") ")
                found.append(Task(int(folder.name), name, rest[0], (folder / "cmdline").read_text()))
            except (OSError, IndexError):
                continue  # it has just ended
        return found

    def helpers(self) -> list[int]:
        """Its wireguard-go processes, dead ones included."""
        return [task.pid for task in self.tasks() if task.name == "wireguard-go"]

    def signal_helper(self, name: str) -> None:
        (pid,) = self.helpers()
        self.host.sh(f"kill -{name} {pid}")

    def filter(self, hook: str, rule: str) -> None:
        """Adds a rule to the IPv4 table `lab`."""
        self.host.nft(
            f"table ip lab {{ chain {hook}_rules {{ type filter hook {hook} priority 0; {rule}; }}; }}"
        )

    def set_cable(self, state: str) -> None:
        self.segment.switch.host.ip(f"link set dev {self._port} {state}")

    def unplug(self) -> None:
        self.segment.switch.host.ip(f"link delete dev {self._port}")


class Replica(Machine):
    """A control-plane pod."""

    role = "control-plane"

    def __init__(self, mesh: "Mesh", name: str, segment: Segment, number: int) -> None:
        super().__init__(mesh, name, segment, number)
        self.extra_flags += ["--endpoint", "auto"]
        self.caller: Caller = self.host

    def use_socket(self) -> EgressSocket:
        """From its next start, and for the world's paths."""
        self.caller = EgressSocket(self.host)
        self.extra_flags += self.caller.flags
        return self.caller


class Worker(Machine):
    """A node, with a stand-in for its kubelet and one pod that answers as `NAME-pod`."""

    role = "node"

    def __init__(self, mesh: "Mesh", name: str, segment: Segment, number: int) -> None:
        super().__init__(mesh, name, segment, number)
        prefixes = mesh.in_use([f"10.244.{number}.", f"fd00:244:0:{number}::"])
        self.pod_cidrs = _on_link([prefix + ("0" if "." in prefix else "") for prefix in prefixes])
        self.pod_addresses = [f"{prefix}2" for prefix in prefixes]
        self.pod_address = self.pod_addresses[0]
        self.pod = mesh.lab.host(f"{name}-pod")
        gateways = _on_link([f"{prefix}1" for prefix in prefixes])
        link((self.host, "pod0", gateways), (self.pod, "eth0", _on_link(self.pod_addresses)))
        self.pod.ip("route add 0.0.0.0/0 dev eth0\nroute add ::/0 dev eth0")
        mesh.lab.listeners(self.pod, self.pod.name)

    def node(self, **changes: object) -> Object:
        usual = {"internal": self.addresses, "pod_cidrs": self.pod_cidrs}
        return node(self.name, **usual | changes)

    def register(self, **changes: object) -> None:
        self.mesh.api.add_nodes([self.node(**changes)], connections=1)

    def annotations(self) -> dict[str, str]:
        notes = self.mesh.api.get_node(self.name)["metadata"]["annotations"]
        return {name: value for name, value in notes.items() if name.startswith("kubeletdnat.io/")}

    @property
    def key_file(self) -> Path:
        return self.host.file(KEY_FILE)


class Mesh:
    """The underlay is one segment, `internet`, whose router forwards nothing."""

    def __init__(self, lab: Lab, api: ApiServer | None = None, families: tuple[int, ...] = (4,)) -> None:
        self.lab, self.api, self.families = lab, api, families
        self.internet = _segment(lab.host("internet"), ("198.51.100.", "2001:db8::"))
        self.segments = [self.internet]
        self.workers: list[Worker] = []
        self.replicas: list[Replica] = []
        self._numbers = itertools.count(11)
        self._kubeconfigs: dict[str, Path] = {}

    def in_use(self, pair: list[str]) -> list[str]:
        return [one for family, one in zip((4, 6), pair, strict=True) if family in self.families]

    def flags(self, role: str) -> list[Argument]:
        flags: list[Argument] = ["--wireguard", "--role", role]
        flags += ["--node-access-network", ",".join(self.in_use([ACCESS_V4, ACCESS_V6]))]
        flags += ["--cluster-cidr", ",".join(self.in_use(["10.244.0.0/16", "fd00:244::/48"]))]
        return [*flags, "--kubeconfig", self.kubeconfig(role)] if self.api else flags

    def kubeconfig(self, role: str) -> Path:
        if role not in self._kubeconfigs:
            self._kubeconfigs[role] = self.api.kubeconfig(f"mesh-{role}", RIGHTS[role])
        return self._kubeconfigs[role]

    def add_nat(self, prefixes: tuple[str, str] | None = None) -> Segment:
        """A private segment behind a router that masquerades IPv4, and forwards no port."""
        number = next(self._numbers)
        router = self.lab.host(f"nat-{number}")
        self.internet.plug(router, number)
        router.sysctl("net.ipv4.ip_forward", 1)
        router.nft(_NAT)
        segment = _segment(router, prefixes or (f"10.1.{number}.", f"fd00:1:{number}::"))
        self.segments.append(segment._replace(outside=self.internet.addresses(number)[0]))
        return self.segments[-1]

    def add_worker(self, name: str, behind: Segment | None = None, *, register: bool = True) -> Worker:
        self.workers.append(worker := Worker(self, name, behind or self.internet, next(self._numbers)))
        if register and self.api:
            worker.register()
        return worker

    def add_replica(self, name: str, behind: Segment | None = None) -> Replica:
        self.replicas.append(Replica(self, name, behind or self.internet, next(self._numbers)))
        return self.replicas[-1]

    def start(self, *flags: Argument) -> None:
        """Starts every agent, and waits until all that should connect do."""
        for agent in [machine.start(*flags) for machine in [*self.replicas, *self.workers]]:
            agent.wait_ready()
        self.wait_connected()

    def unreached(self, *without: Machine) -> list[str]:
        """The paths that fail, from pods to other nodes' pods and from replicas to kubelets and pods."""
        workers = [worker for worker in self.workers if worker not in without]
        replicas = [replica.caller for replica in self.replicas if replica not in without]
        paths = []
        for worker in workers:
            callers = replicas + [other.pod for other in workers if other is not worker]
            paths += [(caller, to, worker.pod.name) for caller in callers for to in worker.pod_addresses]
            paths += [(caller, to, worker.name) for caller in replicas for to in worker.addresses]
        return [f"{caller.name} -> {to}" for caller, to, name in paths if caller.ask(to, timeout=2) != name]

    def wait_connected(self) -> None:
        eventually(self.unreached, PATIENCE, equals=[])

    def leases(self) -> dict[str, Object]:
        """By the key that each announces."""
        found = self.api.request("GET", f"{LEASES}?labelSelector=kubeletdnat.io/member")["items"]
        return {lease["metadata"]["annotations"][KEY]: lease for lease in found}


def _segment(router: Host, prefixes: tuple[str, str]) -> Segment:
    return Segment(Switch(router, *_on_link([f"{prefix}1" for prefix in prefixes])), prefixes)


def _on_link(addresses: list[str]) -> list[str]:
    return [f"{address}/{64 if ':' in address else 24}" for address in addresses]
