"""What one backend's run found, and how it is printed."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median
from textwrap import fill, indent


@dataclass
class Report:
    backend: str
    seed: int
    planned: int
    seconds: float = 0
    faults: Counter[str] = field(default_factory=Counter)  # those that passed
    counts: Counter[str] = field(default_factory=Counter)
    excused: Counter[str] = field(default_factory=Counter)  # connects, by fault
    repairs: dict[str, list[float]] = field(default_factory=dict)  # in seconds
    levels: list[str] = field(default_factory=list)
    story: list[str] = field(default_factory=list)  # the present fault, and its details
    failure: str | None = None

    def __str__(self) -> str:
        verdict = "FAILED after" if self.failure else "passed"
        heading = f"{self.backend}: {verdict} {self.faults.total()} faults in {self.seconds:.0f} s"
        body = self._failure() if self.failure else self._figures()
        return heading + "\n" + indent("\n".join(body), "  ")

    def _failure(self) -> Iterator[str]:
        yield f"Seed:   {self.seed}"
        yield f"Fault:  {'; '.join(self.story)}"
        yield f"Repeat: make soak ARGS='--seed {self.seed} --backend {self.backend} --faults {self.planned}'"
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


def _tally(counts: Counter[str]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.most_common() if count) or "none"


def _row(label: str, text: str) -> str:
    return fill(text, 116, initial_indent=f"{label:<10}", subsequent_indent=" " * 10)
