"""One backend's run, from an empty lab to its report."""

import sys
import time
import traceback
from random import Random

from tests.lab import Lab

from .faults import Fault, deal
from .levels import Gauge
from .oracle import CONTROL_PLANE, GATEWAY
from .report import Report
from .rig import Rig

_PROGRESS_EVERY = 25


def soak(backend: str, count: int, seed: int) -> Report:
    report = Report(backend, seed, count, story=["none yet"])
    began = time.monotonic()
    with Lab() as lab:
        try:
            _run(lab, report)
        except Exception as error:
            cause = str(error) if isinstance(error, AssertionError) else traceback.format_exc()
            report.failure = "\n".join([cause, *_last_words(lab)])
    report.seconds = time.monotonic() - began
    return report


def schedule(backend: str, count: int, seed: int) -> list[Fault]:
    return deal(count, _random(backend, seed, "faults"))


def _run(lab: Lab, report: Report) -> None:
    rig = Rig(lab, report, _random(report.backend, report.seed, "fleet"))
    faults = list(enumerate(schedule(report.backend, report.planned, report.seed), 1))
    half = len(faults) // 2
    # Kills spare one end for half of the run, since only a long life shows a leak.
    for stretch, spared, killed in (
        (faults[:half], GATEWAY, CONTROL_PLANE),
        (faults[half:], CONTROL_PLANE, GATEWAY),
    ):
        gauge = Gauge(spared, rig.ends[spared].sidecar.pid)
        for number, fault in stretch:
            _step(rig, number, fault, killed)
            gauge.sample()
            rig.ends[spared].sidecar.metrics()  # Being scraped is part of that life.
        if stretch:
            report.levels.append(gauge.judge())
    rig.traffic.close()
    rig.traffic.check()
    report.counts.update(rig.traffic.ledger.counts, **{"node changes": rig.fleet.changes})
    report.excused = rig.traffic.ledger.excused


def _step(rig: Rig, number: int, fault: Fault, killed: str) -> None:
    report = rig.report
    # Each fault draws on its own, so that what it finds in the kernel cannot shift the later ones.
    random = _random(report.backend, report.seed, number)
    end = rig.ends[killed if fault.kills else random.choice(fault.roles)]

    report.story = [f"the churn before number {number}", "after " + "; ".join(report.story)]
    rig.fleet.turn()
    rig.fleet.churn(8)
    rig.settle()
    rig.traffic.check()

    report.story = [f"number {number}, {fault.name}, at the {end.role}"]
    fault.strike(rig, end, random)
    rig.check()
    report.faults[fault.name] += 1
    if number % _PROGRESS_EVERY == 0:
        print(f"{report.backend}: {number} of {report.planned}", file=sys.stderr, flush=True)


def _random(backend: str, seed: int, purpose: object) -> Random:
    return Random(f"{seed} {backend} {purpose}")


def _last_words(lab: Lab) -> list[str]:
    latest = {process.name: process for process in lab.processes() if "kubeletdnat" in process.name}
    return [f"--- {name}\n{process.tail(12)}" for name, process in latest.items()]
