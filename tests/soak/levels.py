"""Whether one long-lived controller holds on to memory, threads, descriptors or dead children."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path
from statistics import median_high
from typing import NamedTuple

from .end import DEADLINE

# The allocator's arenas, and the size of the fleet, move it by less than this.
_MEMORY_SLACK_KIB = 2048


class Level(NamedTuple):
    memory: int  # anonymous and resident, in KiB
    threads: int
    descriptors: int

    def __str__(self) -> str:
        return f"{self.memory / 1024:.1f} MiB, {self.threads} threads, {self.descriptors} descriptors"


class Gauge:
    """Follows one process through a stretch with no kill."""

    def __init__(self, role: str, pid: int) -> None:
        self._role = role
        self._proc = Path(f"/proc/{pid}")
        self._samples: list[Level] = []

    def sample(self) -> None:
        self._samples.append(self._level())
        # Any child is a zombie for a moment. A forgotten one stays so.
        zombies, deadline = self._zombies(), time.monotonic() + DEADLINE
        while zombies := zombies & self._zombies():
            assert time.monotonic() < deadline, f"the {self._role} has not reaped {sorted(zombies)}"
            time.sleep(0.05)

    def judge(self) -> str:
        """Compares the end with the second quarter. The first is for warming up."""
        count = len(self._samples)
        early = Level(*map(median_high, zip(*self._samples[count // 4 : count // 2 + 1], strict=True)))
        ceiling = early._replace(memory=early.memory + _MEMORY_SLACK_KIB)
        deadline = time.monotonic() + DEADLINE
        # A tool that is running holds pipes, so wait for a moment of rest.
        while True:
            late = self._level()
            verdict = f"{self._role}, over {count} faults: {early} -> {late}"
            if all(now <= most for now, most in zip(late, ceiling, strict=True)):
                return verdict
            assert time.monotonic() < deadline, f"not level: {verdict}"
            time.sleep(0.05)

    def _level(self) -> Level:
        status = (self._proc / "status").read_text()
        memory, threads = (int(re.search(rf"{key}:\s+(\d+)", status)[1]) for key in ("RssAnon", "Threads"))
        return Level(memory, threads, len(os.listdir(self._proc / "fd")))

    def _zombies(self) -> set[int]:
        children, zombies = [], set()
        for task in os.listdir(self._proc / "task"):
            try:
                children += (self._proc / "task" / task / "children").read_text().split()
            except (FileNotFoundError, ProcessLookupError):
                if task == self._proc.name:  # Only another thread may have ended meanwhile.
                    raise
        for child in children:
            with suppress(FileNotFoundError, ProcessLookupError):
                if "State:\tZ" in Path(f"/proc/{child}/status").read_text():
                    zombies.add(int(child))
        return zombies
