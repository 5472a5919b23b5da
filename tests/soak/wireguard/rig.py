"""Everything that one run stands on, the excuses that a fault may claim, and the checks that follow it."""

import re
import signal
import time
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext

from tests.lab import KUBELET_PORT, Lab, eventually
from tests.lab.mesh import Machine, Replica

from ..end import DEADLINE
from ..report import CUT_SHORT, DELAYED, RESET, Report
from ..traffic import Ledger
from .traffic import Path
from .world import World, answers

# A caller may drop a flow just as it begins to work, and a verdict may be on its way. So we look twice.
_SECOND_LOOK = 0.4
# Longer than a gateway waits when nothing holds it.
_DRAINING = 2.5


class Rig:
    def __init__(self, lab: Lab, report: Report) -> None:
        self.report, self.ledger = report, Ledger()
        self.world = world = World(lab, report.backend, is_mesh=report.topology == "mesh")
        self.api = world.api
        self.absence: str | None = None  # how the API server is to be away in the present fault
        self.paths: list[Path] = []
        self.in_use: dict[Replica, Machine | None] = {}
        self._tunnel_addresses: dict[Machine, str] = {}
        for agent in [machine.start() for machine in world.members]:
            agent.wait_ready(DEADLINE)
        for gateway in world.gateways:
            self.meet(gateway)
        self.paths = [path for replica in world.replicas for path in self._paths_from(replica)]
        self.wait_steady(self.paths)
        world.policy.install("Fail")
        self.in_use = {replica: self._gateway_of(replica) for replica in world.replicas}
        for path in self.paths:
            path.start()

    def close(self) -> None:
        while self.paths:
            self.paths.pop().close()

    def note(self, detail: str) -> None:
        self.report.story.append(detail)

    # Members

    def meet(self, gateway: Machine) -> None:
        """Learns its key and address while its WireGuard lives."""
        assert gateway.known_key
        self._tunnel_addresses[gateway] = eventually(gateway.tunnel_addresses, DEADLINE)[0]

    def admit(self, *replicas: Replica) -> None:
        """A new replica dials as soon as it is ready. Until it is found, its connects may only wait."""
        for replica in replicas:
            replica.agent.wait_ready(DEADLINE)
        paths = [path for replica in replicas for path in self._paths_from(replica)]
        self.paths += paths
        with self.outage(paths):
            for path in paths:
                path.start()

    def dismiss(self, replica: Replica) -> None:
        """Its clients end with its pod, and so does an API server."""
        for path in self.through(replica):
            self.paths.remove(path)
            path.close()
        del self.in_use[replica]
        if replica is self.api.home:
            self.note("the API server ends with it")
            self.ledger.count("API server replaced with its pod")
            self.api.evict()

    def retire(self, replica: Replica) -> None:
        self.dismiss(replica)
        with self.api_away():
            stop(replica)
            self.world.remove(replica)

    def hand_over(self, gateway: Machine) -> None:
        """It leaves once its streams have ended, and none is lost. With no API server it can tell nobody."""
        self.wait_for_standby()
        paths = self.through(gateway)
        with self.api_away(), self.without(gateway), self.outage(paths, may_reset=bool(self.absence)):
            gateway.agent.process.signal(signal.SIGTERM)
            if not self.absence:
                self.wait_left(gateway)
                time.sleep(_DRAINING if paths else 0)
                for path in paths:
                    path.end_stream()
            assert (status := gateway.agent.process.wait(DEADLINE)) == 0, (
                f"{gateway.name} exited with {status}"
            )
            self.world.remove(gateway)
        self.wait_for_standby()

    def through(self, machine: Machine) -> list[Path]:
        """The paths that depend on it. A standby gateway has none."""
        self._note_moves("moves with no outage")
        return [p for p in self.paths if machine in (p.replica, p.worker, self.in_use.get(p.replica))]

    # What a fault may claim

    @contextmanager
    def api_away(self) -> Iterator[None]:
        """In the manner that was dealt, if any. One that has ended with its pod is started afterwards."""
        api = self.api
        if self.absence == "killed":
            api.stop()
        manners = {"frozen": api.process.paused, "cut off": api.cut_off} if api.process.running else {}
        with manners.get(self.absence, nullcontext)():
            yield
        if not api.process.running:
            self.world.start_api()

    @contextmanager
    def outage(self, paths: list[Path], *, may_reset: bool = False) -> Iterator[None]:
        """Lasts until these paths work again. They may be delayed, and lose nothing.

        `may_reset` is for a fault that itself destroys the translations of open connections, or keeps their
        gateway away for longer than they wait.
        """
        fault = self.report.fault
        for path in paths:
            path.begin_outage()
        yield
        began = time.monotonic()
        if not paths:
            return
        self.report.repairs.setdefault(fault, []).append(self.wait_steady(paths) - began)
        for path in paths:
            path.end_outage()
        excused = {DELAYED, *((CUT_SHORT, RESET) if may_reset else ())}
        for path in paths:
            counts, details = path.outcome()
            for what, count in counts.items():
                if what in excused:
                    self.report.counts[what] += count
                    self.report.losses.setdefault(fault, Counter())[what] += count
                else:
                    self.ledger.violations.append(f"{what}, which no outage excuses: {path}, {details[what]}")
        self._note_moves("moves")

    def _note_moves(self, name: str) -> None:
        """Streams that have outlived one are opened afresh, so that we know the gateway of each."""
        for replica in dict.fromkeys(path.replica for path in self.paths):
            if self.in_use.get(replica, gateway := self._gateway_of(replica)) is not gateway:
                self.report.counts[name] += 1
                for path in (each for each in self.paths if each.replica is replica):
                    path.end_stream()
            self.in_use[replica] = gateway

    # Waits and checks

    def wait_steady(self, paths: list[Path]) -> float:
        """Gives the time from which they were seen to work."""
        deadline = time.monotonic() + DEADLINE
        while True:
            eventually(lambda: self._trouble(paths), max(0, deadline - time.monotonic()), equals=None)
            seen = time.monotonic()
            time.sleep(_SECOND_LOOK)
            if not self._trouble(paths):
                return seen

    def wait_answering(self, count: int, replicas: Collection[Replica] = ()) -> None:
        """Until these replicas, or all, have judged so many gateways to answer."""
        for replica in replicas or self.world.replicas:
            eventually(lambda one=replica: _answering(one), DEADLINE, equals=count)

    def wait_left(self, gateway: Machine) -> None:
        eventually(lambda: gateway not in map(self.world.in_use_by, self.world.replicas), DEADLINE)

    def wait_for_standby(self) -> None:
        """Until each replica has a second gateway, on which the next fault can count."""
        self.wait_steady(self.paths)
        keys = [each.known_key for each in self._tunnel_addresses]
        for replica in self.world.replicas if len(keys) > 1 else ():
            eventually(lambda one=replica: _lanes_held(one, keys), DEADLINE, equals=2)

    @contextmanager
    def without(self, gateway: Machine) -> Iterator[None]:
        """Meanwhile no wait expects it to answer."""
        address = self._tunnel_addresses.pop(gateway)
        yield
        if gateway in self.world.gateways:
            self._tunnel_addresses[gateway] = address

    def violations(self) -> list[str]:
        """Tries every target and stream afresh, and gives all that was wrong since the last call."""
        found = [
            f"{each.name} exited by itself" for each in self.world.members if not each.agent.process.running
        ]
        for path in self.paths:
            path.try_everything()
        if trouble := self.world.policy.trouble():
            found.append(trouble)
        self._note_moves("moves with no outage")
        while self.ledger.violations:
            found.append(self.ledger.violations.pop(0))
        return self.world.leaks() + found

    def check(self) -> None:
        found = self.violations()
        assert not found, "\n".join(found[:10])

    def _trouble(self, paths: list[Path]) -> str | None:
        for path in paths:
            for target in path.targets[:2]:
                if not answers(path.replica.host, target.dialled, KUBELET_PORT):
                    return f"{path.replica.name} does not reach {target.dialled}"
        for replica in {path.replica for path in paths}:
            for gateway, address in self._tunnel_addresses.items():
                if not answers(replica.host, address, 0):
                    return f"{replica.name} does not reach {gateway.name}"
            if self._tunnel_addresses and (count := _answering(replica)) != len(self._tunnel_addresses):
                return f"{replica.name} says that {count} gateways answer"
        return None

    def _gateway_of(self, replica: Replica) -> Machine | None:
        return None if self.world.is_mesh else self.world.in_use_by(replica)

    def _paths_from(self, replica: Replica) -> list[Path]:
        return [Path(replica, each, self.world.targets(each), self.ledger) for each in self.world.workers]


def stop(machine: Machine) -> None:
    status = machine.agent.stop(DEADLINE)
    assert status == 0, f"{machine.name} exited with {status} on SIGTERM"


def _lanes_held(replica: Replica, keys: list[str]) -> int:
    allowed = replica.allowed()
    return sum(not {"250.96.0.0/12", "245.96.0.0/12"}.isdisjoint(allowed.get(key, ())) for key in keys)


def _answering(replica: Replica) -> int:
    """Parsing a whole scrape would cost more than the rest of a fault."""
    found = re.search(
        r'^kubeletdnat_gateways\{state="answering"\} (\d+)', replica.agent.get("/metrics")[1], re.M
    )
    return int(found[1]) if found else 0
