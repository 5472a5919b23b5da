"""One run of a topology on a backend, from an empty lab to its report."""

import time
import traceback

from tests.lab import Lab

from .dealing import deal, seeded
from .faults import FAULTS, Fault
from .levels import Gauge
from .oracle import CONTROL_PLANE, GATEWAY
from .report import Report
from .rig import Rig
from .wireguard import run as wireguard


def soak(topology: str, backend: str, count: int, seed: int, only: str) -> Report:
    report = Report(topology, backend, seed, count, only, story=["none yet"])
    began = time.monotonic()
    with Lab() as lab:
        try:
            (_run if topology == "vpn" else wireguard.run)(lab, report)
        except Exception as error:
            cause = str(error) if isinstance(error, AssertionError) else traceback.format_exc()
            report.failure = "\n".join([cause, *_last_words(lab)])
    report.seconds = time.monotonic() - began
    return report


def schedule(backend: str, count: int, seed: int) -> list[Fault]:
    """A kill in mid-write works differently on each backend, so each gets one."""
    (mid_write,) = (fault for fault in FAULTS if fault.name == "killed in mid-write")
    others = [fault for fault in FAULTS if fault is not mid_write]
    # In a long run it must also come up by weight.
    faults = [mid_write, *deal(FAULTS if count > len(FAULTS) else others, backend, count - 1, seed)]
    seeded(seed, backend, "order").shuffle(faults)
    return faults


def _run(lab: Lab, report: Report) -> None:
    rig = Rig(lab, report, seeded(report.seed, report.backend, "fleet"))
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
    random = seeded(report.seed, report.backend, number)
    end = rig.ends[killed if fault.kills else random.choice(fault.roles)]

    report.story = [f"the churn before number {number}", "after " + "; ".join(report.story)]
    rig.fleet.turn()
    rig.fleet.churn(8)
    rig.settle()
    rig.traffic.check()

    report.story = [f"number {number}, {fault.name}, at the {end.role}"]
    fault.strike(rig, end, random)
    rig.check()
    report.passed(fault.name)


def _last_words(lab: Lab) -> list[str]:
    hosts = [host for host in lab.hosts if host.file("/run").exists()]  # not the pods that are gone
    latest = {each.name: each for host in hosts for each in host.processes if "kubeletdnat" in each.name}
    return [f"--- {name}\n{process.tail(12)}" for name, process in latest.items()]
