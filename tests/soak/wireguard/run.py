"""One run in a WireGuard topology."""

import re
import time
from contextlib import closing
from copy import deepcopy

from tests.lab import Lab

from ..dealing import deal, seeded
from ..report import Report
from . import faults, lockouts, misdirections
from .faults import Fault
from .proofs import prove_checks
from .rig import Rig

FAULTS = {"gateways": faults.GATEWAYS + lockouts.FAULTS + misdirections.FAULTS, "mesh": faults.MESH}
# How the API server is away. Starting it again costs as much as several faults.
_ABSENCES = {None: 62, "frozen": 18, "cut off": 18, "killed": 2}


def schedule(
    topology: str, backend: str, count: int, seed: int, only: str = ""
) -> list[tuple[Fault, str | None]]:
    random = seeded(seed, topology, backend)
    kinds = [fault for fault in FAULTS[topology] if re.search(only, fault.name)]
    assert kinds, f"no fault matches {only!r}"
    absences = random.choices(list(_ABSENCES), list(_ABSENCES.values()), k=count)
    dealt = zip(deal(kinds, backend, count, seed), absences, strict=True)
    return [(fault, None if fault.needs_api else absence) for fault, absence in dealt]


def run(lab: Lab, report: Report) -> None:
    # The clients end first, while every pod that they need is there.
    with closing(Rig(lab, report)) as rig:
        rig.check()
        _strike_all(rig, report)
        report.counts.update(rig.ledger.counts)
        report.story = ["showing that each check can fail"]
        rig.report = deepcopy(report)  # what the proofs break is no part of the figures
        prove_checks(rig)


def _strike_all(rig: Rig, report: Report) -> None:
    dealt = schedule(report.topology, report.backend, report.planned, report.seed, report.only)
    for number, (fault, rig.absence) in enumerate(dealt, 1):
        random = seeded(report.seed, report.topology, report.backend, number)
        victim = random.choice(getattr(rig.world, fault.at))
        report.fault, before = fault.name, report.story[0]
        report.story = [f"number {number}, {fault.name}", f"at {victim.name}", f"after {before}"]
        if rig.absence:
            rig.note(f"the API server is {rig.absence}")
            report.counts[f"API server {rig.absence}"] += 1
            report.api_away[fault.name] += 1
        if fault.at == "gateways" and not rig.through(victim):
            rig.note("it is a standby")
            report.counts["faults at a standby"] += 1
        began = time.monotonic()
        fault.strike(rig, victim, random)
        rig.check()
        report.durations[fault.name] += time.monotonic() - began
        report.passed(fault.name)
