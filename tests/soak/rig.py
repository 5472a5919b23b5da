"""Everything that one backend's run stands on, and the comparison that follows each fault."""

import time
from random import Random

from tests.lab import ApiServer, Lab, Topology

from . import kernel, traps
from .end import DEADLINE, End
from .fleet import Fleet
from .oracle import CONTROL_PLANE, GATEWAY
from .report import Report
from .traffic import Traffic


class Rig:
    def __init__(self, lab: Lab, report: Report, random: Random) -> None:
        self.report = report
        self.api = ApiServer(lab.host("api"), "--watch-cache=true")
        self.topology = topology = Topology(lab, self.api)
        self.fleet = Fleet(topology, self.api, random)
        kubeconfig = self.api.kubeconfig()
        self.ends = {
            role: End(host, role, report.backend, kubeconfig)
            for role, host in ((CONTROL_PLANE, topology.control_plane), (GATEWAY, topology.gateway))
        }
        self._was_split = dict.fromkeys(self.ends, False)
        for end in self.ends.values():
            traps.install(end)
            end.start()
        for end in self.ends.values():
            end.learn_frame()
        self.settle()
        self.traffic = Traffic(topology.control_plane)
        lab.defer(self.traffic.close)
        self.traffic.confirm()

    def note(self, detail: str) -> None:
        """Adds to what a failure will say of the present fault."""
        self.report.story.append(detail)

    def difference(self, end: End) -> list[str]:
        return kernel.difference(end.read(), end.wanted(self.api.list_nodes()))

    def settle(self, *ends: End) -> float:
        """Waits until these ends, or both, hold what they should. Gives the time when that was seen."""
        nodes = self.api.list_nodes()
        for end in ends or self.ends.values():
            self._wait_for(end, end.wanted(nodes))
        return time.monotonic()

    def check(self) -> None:
        self.settle()
        self.traffic.confirm()
        leaked = self.topology.leaked()
        assert not leaked, f"{leaked} packets for the access network left the pod by eth0"

    def _wait_for(self, end: End, wanted: kernel.Reading) -> None:
        began = time.monotonic()
        while True:
            waited = time.monotonic() - began
            end.check_alive()
            found = end.read()
            if not (difference := kernel.difference(found, wanted)):
                break
            heading = f"the {end.role}'s kernel still differs after {DEADLINE} s, in {len(difference)} places"
            assert waited < DEADLINE, "\n".join([heading, *difference[:30]])
            time.sleep(min(waited / 5, 0.5))
        if found.is_split != self._was_split[end.role]:
            self._was_split[end.role] = found.is_split
            self.report.counts["splits" if found.is_split else "folds"] += 1
