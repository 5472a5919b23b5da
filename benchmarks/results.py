"""The figures of one run, as tables and a plot."""

import math
import os
import platform
import re
import statistics
from dataclasses import dataclass, field
from pathlib import Path

PAGE = Path(__file__).with_name("README.md")
PLOT = PAGE.with_name("latency.png")


def p99(samples: list[float]) -> float:
    return sorted(samples)[math.ceil(len(samples) * 0.99) - 1]


def ms(seconds: float) -> str:
    value = seconds * 1000
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f} ms"


@dataclass
class Results:
    lines: list[str] = field(default_factory=list)
    missed: list[str] = field(default_factory=list)
    headlines: dict[str, str] = field(default_factory=dict)
    latencies: dict[str, list[float]] = field(default_factory=dict)
    first_commits: dict[str, float] = field(default_factory=dict)  # of those that make several
    _title: str = ""  # of the table that is being filled

    def table(self, title: str, *headings: str) -> None:
        self._title = title
        self._say("", f"### {title}", "", _row(headings), "|" + "---|" * len(headings))

    def row(self, *cells: object) -> None:
        self._say(_row(cells))

    def headline(self, what: str, figure: str) -> None:
        """One of the few with which the page opens."""
        self.headlines[what] = figure

    def goal(self, figure: str, goal: str, is_met: bool) -> str:
        """Returns the figure, and notes it if it misses its goal."""
        if not is_met:
            self.missed.append(f"{figure}, against {goal} ({self._title})")
        return figure

    def publish(self) -> None:
        cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        machine = (
            f"One run on {os.cpu_count()} cores of {cpu[1] if cpu else platform.machine()}, "
            f"Linux {platform.release().partition('-')[0]}, Python {platform.python_version()}."
        )
        headlines = ["| What | Figure |", "|---|---|", *map(_row, self.headlines.items())]
        page = _replace(PAGE.read_text(), "headlines", headlines)
        PAGE.write_text(_replace(page, "figures", [machine, *self.lines]))
        self._plot()

    def _say(self, *lines: str) -> None:
        self.lines += lines
        print(*lines, sep="\n", flush=True)

    def _plot(self) -> None:
        from matplotlib.figure import Figure

        names = sorted(self.latencies, key=lambda name: -statistics.median(self.latencies[name]))
        medians = [statistics.median(self.latencies[name]) * 1000 for name in names]
        tails = [p99(self.latencies[name]) * 1000 for name in names]
        figure = Figure(figsize=(8, 3.6), layout="constrained")
        axes = figure.subplots()
        colours = ["#1f6feb" if name.startswith("kubeletdnat") else "#7d8793" for name in names]
        axes.barh(names, medians, color=colours, log=True)
        axes.plot(tails, names, "|", color="black", markersize=12, label="p99")
        firsts = [seconds * 1000 for seconds in self.first_commits.values()]
        axes.plot(firsts, list(self.first_commits), "o", color="black", markersize=4, label="first commit")
        for name, median in zip(names, medians, strict=True):
            axes.annotate(f"  {ms(median / 1000)}", (0.1, name), va="center", color="white", weight="bold")
        axes.set(xlabel="watch event to kernel commit, median (ms, log scale)", xlim=(0.1, max(tails) * 2))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
        figure.savefig(PLOT, dpi=110)


def _replace(page: str, section: str, lines: list[str]) -> str:
    between = rf"(?<=<!-- {section} -->\n).*(?=<!-- end of {section} -->)"
    return re.sub(between, lambda _: "\n".join([*lines, ""]), page, flags=re.DOTALL)


def _row(cells) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"
