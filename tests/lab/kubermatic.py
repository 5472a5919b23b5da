"""The algorithm of Kubermatic's controller, written apart from the product, to take over from and to race."""

from collections.abc import Iterable
from dataclasses import dataclass

from .addresses import ACCESS_V4, KUBELET_PORT
from .host import Host
from .nodes import Object


@dataclass(frozen=True)
class Kubermatic:
    host: Host
    variant: str = "iptables-nft"
    network: str = ACCESS_V4
    chain: str = "node-access-dnat"
    interface: str = "tun0"

    def sync(self, nodes: Iterable[Object]) -> bool:
        """Saves the table and, if anything differs, restores the whole chain. Says whether it wrote."""
        wanted = self.rules(nodes)
        saved = self.host.run(f"{self.variant}-save", "-t", "nat").stdout.splitlines()
        hooks = [f"OUTPUT -j {self.chain}", f"POSTROUTING -o {self.interface} -j MASQUERADE"]
        missing = [f"-I {hook}" for hook in hooks if f"-A {hook}" not in saved]
        if not missing and wanted == [line for line in saved if line.startswith(f"-A {self.chain} ")]:
            return False
        script = ["*nat", f":{self.chain} - [0:0]", *missing, *wanted, "COMMIT", ""]
        self.host.run(f"{self.variant}-restore", "--noflush", input="\n".join(script))
        return True

    def rules(self, nodes: Iterable[Object]) -> list[str]:
        """Sorted as text, with duplicates kept."""
        return sorted(rule for node in nodes for rule in self._rules_for(node["status"]))

    def _rules_for(self, status: Object) -> list[str]:
        entries = [entry for entry in status.get("addresses", []) if ":" not in entry["address"]]
        internal = [entry["address"] for entry in entries if entry["type"] == "InternalIP"]
        if not internal:
            return []
        port = status.get("daemonEndpoints", {}).get("kubeletEndpoint", {}).get("Port", 0)
        port = port if port > 0 else KUBELET_PORT
        access = ".".join(self.network.split(".")[:2] + internal[0].split(".")[2:])
        return [
            f"-A {self.chain} -d {entry['address']}/32 -p tcp -m tcp --dport {port}"
            f" -j DNAT --to-destination {access}:{port}"
            for entry in entries
            if entry["type"] in ("InternalIP", "ExternalIP")
        ]
