"""What other programs do to our rules, routes and settings. Each function gives a shell command.

No edit sends the client to another node: that would be the fault's doing, and the check for wrong
nodes could no longer be absolute.
"""

import re
from random import Random

from tests.lab import ACCESS_V4, ACCESS_V6, KUBELET_PORT, access_address
from tests.lab.addresses import GATEWAY as GATEWAY_ADDRESSES

from .end import End
from .fleet import STABLE
from .kernel import CHAIN, FORWARDING, ROUTE_PROTOCOL
from .oracle import CONTROL_PLANE

_TABLE = "inet kubeletdnat"


class Damage:
    """Aimed at one end, one address family and, where it matters, one stable node."""

    def __init__(self, end: End, random: Random) -> None:
        self._end, self._random = end, random
        self._is_nftables = end.backend == "nftables"
        self._is_pod = end.role == CONTROL_PLANE
        self._family = family = random.choice((4, 6))
        self._map = f"{_TABLE} dnat{family}"
        self._tool = f"{'iptables' if family == 4 else 'ip6tables'}-{end.backend.removeprefix('iptables-')}"
        self._nat = f"{self._tool} -w -t nat"
        self._network = ACCESS_V4 if family == 4 else ACCESS_V6
        node = random.choice(STABLE)
        self._node = node.internal4 if family == 4 else node.internal6
        self._dialled = self._node if self._is_pod else access_address(self._node)
        self._unowned = "10.254.200.1" if family == 4 else "fd00:254::c8:1"
        # The gateway drops an access address that is nobody's, and has no kubelet of its own.
        self._dead_end = self._unowned if self._is_pod else GATEWAY_ADDRESSES[family == 6]

    def table_flushed(self) -> str:
        return f"nft flush table {_TABLE}" if self._is_nftables else f"{self._nat} -F"

    def table_deleted(self) -> str:
        if self._is_nftables:
            return f"nft delete table {_TABLE}"
        return f"printf '*nat\\nCOMMIT\\n' | {self._tool}-restore -w"

    def translations_flushed(self) -> str:
        return f"nft flush map {self._map}" if self._is_nftables else f"{self._nat} -F {CHAIN}"

    def jump_deleted(self) -> str:
        return self._delete(*self._jump())

    def jump_doubled(self) -> str:
        chain, rule = self._jump()
        if self._is_nftables:
            return f"nft 'add rule {_TABLE} {chain} {rule.partition(' #')[0]}'"
        return f"{self._nat} -A {chain} {rule}"

    def masquerade_deleted(self) -> str:
        return self._delete(*self._find("masquerade" if self._is_nftables else "-j MASQUERADE"))

    def translation_deleted(self) -> str:
        if self._is_nftables:
            return f"nft 'delete element {self._map} {{ {self._key(self._dialled)} }}'"
        return self._delete(*self._translation())

    def target_edited(self) -> str:
        if self._is_nftables:
            key = self._key(self._dialled)
            delete = f"delete element {self._map} {{ {key} }}"
            return f"nft '{delete}; add element {self._map} {{ {key} : {self._dead_end} }}'"
        chain, rule = self._translation()
        lines = f"-D {chain} {rule}\\n-A {chain} {self._dnat(self._dialled)}"
        return f"printf '*nat\\n{lines}\\nCOMMIT\\n' | {self._tool}-restore -w --noflush"

    def return_inserted(self) -> str:
        if self._is_nftables:
            return f"nft insert rule {_TABLE} translate return"
        return f"{self._nat} -I {self._translation()[0]} -j RETURN"

    def translation_added(self) -> str:
        if self._is_nftables:
            return f"nft 'add element {self._map} {{ {self._key(self._unowned)} : {self._dead_end} }}'"
        return f"{self._nat} -A {CHAIN} {self._dnat(self._unowned)}"

    def relay_flushed(self) -> str:
        return f"nft flush chain {_TABLE} relay" if self._is_nftables else f"{self._tool} -w -t mangle -F"

    def route_deleted(self) -> str:
        network = self._random.choice((self._network, self._node)) if self._family == 6 else self._network
        return f"ip -{self._family} route delete {network} dev tun0 proto {ROUTE_PROTOCOL}"

    def unreachable_route_deleted(self) -> str:
        return f"ip -{self._family} route delete unreachable {self._network} metric 1000001"

    def forwarding_off(self) -> str:
        return f"echo 0 > /proc/sys/{self._random.choice(FORWARDING).replace('.', '/')}"

    def _jump(self) -> tuple[str, str]:
        """nftables has no jump. Its counterpart is the rule that looks in the map."""
        if self._is_nftables:
            return self._find(f"@dnat{self._family}")
        return self._find(self._random.choice((f"-j {CHAIN}$", "^(OUTPUT|PREROUTING) ")))

    def _translation(self) -> tuple[str, str]:
        port = f" -p tcp -m tcp --dport {KUBELET_PORT}" if self._is_pod else ""
        return self._find(f"-d {re.escape(self._dialled)}/(32|128){port} -j DNAT")

    def _find(self, pattern: str) -> tuple[str, str]:
        """The chain and the text of a rule that matches."""
        if self._is_nftables:
            listing = self._end.host.sh(f"nft --handle list table {_TABLE}")
            chains = re.findall(r"^\tchain (\S+) .*?\n(.*?)^\t}", listing, re.MULTILINE | re.DOTALL)
            rules = [(chain, line.strip()) for chain, body in chains for line in body.splitlines()]
        else:
            rules = re.findall(r"^-A (\S+) (.*)", self._end.host.sh(f"{self._nat} -S"), re.MULTILINE)
        found = [rule for rule in rules if re.search(pattern, " ".join(rule))]
        assert found, f"no rule at the {self._end.role} matches {pattern}"
        return self._random.choice(found)

    def _delete(self, chain: str, rule: str) -> str:
        if self._is_nftables:
            return f"nft delete rule {_TABLE} {chain} handle {rule.split()[-1]}"
        return f"{self._nat} -D {chain} {rule}"

    def _key(self, address: str) -> str:
        return f"{address} . {KUBELET_PORT}" if self._is_pod else address

    def _dnat(self, address: str) -> str:
        """Spelled like one of ours, so that only its addresses give it away."""
        if not self._is_pod:
            return f"-d {address} -j DNAT --to-destination {self._dead_end}"
        to = self._dead_end if self._family == 4 else f"[{self._dead_end}]"
        return f"-d {address} -p tcp --dport {KUBELET_PORT} -j DNAT --to-destination {to}:{KUBELET_PORT}"
