"""In a user namespace one transaction holds only so much. Large states load in stages, and switch at once."""

import itertools
import subprocess
from contextlib import closing
from ipaddress import ip_address

import pytest

from chains.addresses import Destination
from chains.choice import every_backend
from chains.errors import KernelError, TooLargeError
from chains.iptables.tools import Tools
from chains.nftables.channel import Channel
from chains.ruleset import REFUSED, OutboundFrame
from tests.integration.files import fleet, from_file
from tests.lab.programs import SCRIPTS

FRAME = OutboundFrame("node-access-dnat", "tun0", (4,), refuses=True)
DUMP = {
    "nftables": "nft list ruleset",
    "iptables-nft": "iptables-nft-save",
    "iptables-legacy": "iptables-legacy-save",
}


def test_five_thousand_nodes_load_change_and_go(host, backend):
    first = subprocess.list2cmdline(from_file(host, *fleet(5000)))
    moved = subprocess.list2cmdline(from_file(host, *fleet(5000, internal="10.2.128.1"), name="moved.json"))
    command = f"{SCRIPTS / 'kubeletdnat'}"
    script = f"""
        {command} reconcile {first} --backend {backend}
        {DUMP[backend]} | grep -o ' 10.254.[0-9]*\\.[0-9]' | wc -l
        {command} reconcile {moved} --backend {backend}
        {command} plan {moved} --backend {backend} --exit-code
        {command} cleanup
        {DUMP[backend]} | grep -c -e KDNAT -e kubeletdnat -e node-access || true
    """
    said = host.run(
        "unshare", "--map-root-user", "--net", "sh", "-ec", script, timeout=250
    ).stdout.splitlines()
    assert (said[1], said[3], said[5]) == ("10000", f"No changes. 10000 rules on {backend}.", "0")


class SmallBuffer:
    """Refuses long transactions as a user namespace does, so that packets can be sent between the others."""

    def __init__(self, monkeypatch, after_each):
        self.commits, self.fail_at = 0, None
        for owner, method, fits in (
            (Tools, "write", lambda script: script.count("\n") <= 300),
            (Channel, "commit", lambda commands: sum(len(each.body) for each in commands) <= 36_000),
        ):
            monkeypatch.setattr(owner, method, self._limited(getattr(owner, method), fits, after_each))

    def _limited(self, real, fits, after_each):
        def limited(tool, script):
            script = script if isinstance(script, str) else list(script)
            if not fits(script):
                raise TooLargeError("Message too long")
            self.commits += 1
            if self.commits == self.fail_at:
                raise KernelError("killed")
            real(tool, script)
            return after_each()

        return limited


@pytest.mark.parametrize(
    ("name", "count"), [("nftables", 2500), ("iptables-nft", 400), ("iptables-nft", 600)]
)
def test_packets_meet_the_old_rules_and_then_the_new_even_if_a_load_is_cut(
    topology, pod, monkeypatch, name, count
):
    topology.tunnel.push()
    topology.serve("old", "10.1.1.1")
    topology.serve("new", "10.1.1.2")
    keys = [Destination(ip_address("10.9.0.1") + n, 10250) for n in range(count)]
    refused = [Destination(key.address, 10257) for key in keys[:20]]
    states = {
        "old": dict.fromkeys(keys, ip_address("10.254.1.1")) | dict.fromkeys(refused[:15], REFUSED[4]),
        "new": dict.fromkeys(keys, ip_address("10.254.1.2")) | dict.fromkeys(refused[5:], REFUSED[4]),
    }
    seen = []
    buffer = SmallBuffer(
        monkeypatch, lambda: seen.append({pod.ask(str(key.address)) for key in keys[:: count // 4]})
    )
    (backend,) = (each for each in every_backend(FRAME, 512) if each.name == name)

    with pod.enter(), closing(backend):
        backend.replace(states["old"])
        assert seen == [{None}] * (len(seen) - 1) + [{"old"}]
        buffer.commits = 0
        backend.replace(states["new"])
        stages = buffer.commits
        assert stages >= 4

        for cut, (before, after) in zip(
            range(2, stages + 1), itertools.cycle([("new", "old"), ("old", "new")])
        ):
            seen.clear()
            buffer.commits, buffer.fail_at = 0, cut
            with pytest.raises(KernelError, match="killed"):
                backend.replace(states[after])
            backend.replace(states[after])
            switch = seen.index({after})
            assert seen == [{before}] * switch + [{after}] * (len(seen) - switch)
            assert not backend.compare(states[after])
    assert "spare" not in pod.netfilter()[name]
