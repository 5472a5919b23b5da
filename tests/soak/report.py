"""What one run found, and how it is printed."""

import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median
from textwrap import fill, indent

_PROGRESS_EVERY = 25
DELAYED, FAILED, RESET = "connect lost a SYN", "connect failed", "connection reset"
CUT_SHORT = "connection reset as it opened"  # after its handshake, and before the greeting


@dataclass
class Report:
    topology: str
    backend: str
    seed: int
    planned: int
    only: str = ""  # a pattern for the names of the faults
    seconds: float = 0
    faults: Counter[str] = field(default_factory=Counter)  # those that passed
    counts: Counter[str] = field(default_factory=Counter)
    excused: Counter[str] = field(default_factory=Counter)  # connects, by fault
    repairs: dict[str, list[float]] = field(default_factory=dict)  # in seconds
    durations: Counter[str] = field(default_factory=Counter)  # seconds in all, by fault
    api_away: Counter[str] = field(default_factory=Counter)  # by fault
    losses: dict[str, Counter[str]] = field(default_factory=dict)  # what WireGuard's faults were excused
    fault: str = ""  # the present one
    levels: list[str] = field(default_factory=list)
    story: list[str] = field(default_factory=list)  # the present fault, and its details
    failure: str | None = None

    def passed(self, fault: str) -> None:
        self.faults[fault] += 1
        if (number := self.faults.total()) % _PROGRESS_EVERY == 0:
            print(
                f"{self.topology} on {self.backend}: {number} of {self.planned}", file=sys.stderr, flush=True
            )

    def __str__(self) -> str:
        verdict = "FAILED after" if self.failure else "passed"
        heading = f"{self.topology} on {self.backend}: {verdict} {self.faults.total()} faults"
        heading += f" in {self.seconds:.0f} s"
        figures = self._figures if self.topology == "vpn" else self._wireguard_figures
        body = self._failure() if self.failure else figures()
        return heading + "\n" + indent("\n".join(body), "  ")

    def _failure(self) -> Iterator[str]:
        yield f"Seed:   {self.seed}"
        yield f"Fault:  {'; '.join(self.story)}"
        options = f"--topology {self.topology} --backend {self.backend} --faults {self.planned}"
        if self.only:
            options += f' --only "{self.only}"'
        yield f"Repeat: make soak ARGS='--seed {self.seed} {options}'"
        yield str(self.failure)

    def _figures(self) -> Iterator[str]:
        counts = self.counts

        def listed(*names: str) -> str:
            return ", ".join(f"{name} {counts[name]:,}" for name in names)

        yield _row("Faults", _tally(self.faults))
        tree = () if self.backend == "nftables" else ("splits", "folds")
        yield _row("Covered", listed("node changes", "kills in mid-write", "reconciles that wrote", *tree))
        yield _row("Connects", f"{counts['connects']:,} with no excuse, all answered at the first SYN")
        yield _row(
            "Outages",
            f"{counts['connects in an outage']:,} more connects, of which {counts['connect failed']:,} failed"
            f" and {counts['connect lost a SYN']:,} got through on a retransmit",
        )
        yield _row("Excused", _tally(self.excused))
        yield _row(
            "Streams", f"{counts['echoes']:,} echoes; outages interrupted {counts['stream interrupted']}"
        )
        for group, times in sorted(self.repairs.items()):
            figures = f"median {median(times) * 1000:.0f} ms, max {max(times) * 1000:.0f} ms"
            yield _row("Repair", f"{group}: {figures}, of {len(times)}")
        yield from (_row("Level", level) for level in self.levels)

    def _wireguard_figures(self) -> Iterator[str]:
        yield _row("Faults", _tally(self.faults))
        yield _row("Counts", _tally(self.counts))
        means = (f"{name} {self.durations[name] / count:.0f}" for name, count in sorted(self.faults.items()))
        yield _row("Seconds", ", ".join(means))
        for fault, losses in sorted(self.losses.items()):
            yield _row("Excused", f"{fault}: {_tally(losses)}")


def tables(reports: list[Report]) -> str:
    """In Markdown: one of all runs, and one of the faults of each WireGuard topology."""
    head = ["Topology", "Backend", "Faults", "Minutes", "Connects with no excuse", "Connects in an outage"]
    rows = [[*head, "Delayed", "Failed", "Connections broken"]]
    for each in reports:
        counts = each.counts
        kinds = ("connects", "connects in an outage", DELAYED, FAILED)
        broken = counts[CUT_SHORT] + counts[RESET] + counts["stream interrupted"]
        figures = [*(counts[kind] for kind in kinds), broken]
        rows.append([each.topology, each.backend, each.faults.total(), f"{each.seconds / 60:.1f}", *figures])
    topologies = dict.fromkeys(each.topology for each in reports if each.topology != "vpn")
    by_fault = [_by_fault([each for each in reports if each.topology == name]) for name in topologies]
    return "\n\n".join(map(_markdown, [rows, *by_fault]))


def _by_fault(reports: list[Report]) -> list[list[object]]:
    head = [
        f"Fault ({reports[0].topology})",
        "Dealt",
        "With the API server away",
        "Delayed",
        "Failed",
        "Reset as they opened",
        "Reset later",
    ]
    rows = [[*head, "Wait for the paths, median and slowest"]]
    for fault, count in sorted(sum((each.faults for each in reports), Counter()).items()):
        losses = sum((each.losses.get(fault, Counter()) for each in reports), Counter())
        times = [seconds for each in reports for seconds in each.repairs.get(fault, [])]
        wait = f"{median(times):.1f} and {max(times):.1f} s" if times else "No outage"
        away = sum(each.api_away[fault] for each in reports)
        rows.append(
            [fault, count, away, *(losses[kind] for kind in (DELAYED, FAILED, CUT_SHORT, RESET)), wait]
        )
    return rows


def _markdown(rows: list[list[object]]) -> str:
    lines = [" | ".join(f"{cell:,}" if isinstance(cell, int) else cell for cell in row) for row in rows]
    head, *body = (f"| {line} |" for line in lines)
    return "\n".join([head, "|---" * len(rows[0]) + "|", *body])


def _tally(counts: Counter[str]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.most_common() if count) or "none"


def _row(label: str, text: str) -> str:
    return fill(text, 116, initial_indent=f"{label:<10}", subsequent_indent=" " * 10)
