"""Reading a process's cost from outside."""

import os
import re
import time
from pathlib import Path

from tests.lab import ACCESS_V4, Host, Process, Sidecar


def cpu_seconds(pid: int) -> float:
    """Of its threads, to the nanosecond, and of the children that it has reaped, to the clock tick."""
    threads = sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return threads / 1e9 + (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


def total_cpu_seconds(pid: int) -> float:
    """Also of its threads that have ended, but only to the clock tick."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


def peak_mebibytes(pid: int) -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def wait_for_log(process: Process, text: str, offset: int = 0, timeout: float = 300) -> float:
    """When the text appeared in its output past `offset`. Unlike a scrape, this costs the process nothing."""
    deadline = time.monotonic() + timeout
    with process.log.open() as log:
        log.seek(offset)
        seen = ""
        while text not in (seen := seen[-len(text) :] + log.read()):
            assert process.running, process.tail()
            assert time.monotonic() < deadline, f"no {text!r} from {process.name}:\n{process.tail()}"
            time.sleep(0.001)
    return time.monotonic()


def start_sidecar(pod: Host, *flags: object) -> tuple[Sidecar, float]:
    """A ready sidecar, and the seconds that it took."""
    began = time.monotonic()
    sidecar = pod.sidecar("--node-access-network", ACCESS_V4, *flags)
    return sidecar, wait_for_log(sidecar.process, '"msg": "ready"') - began


def resident_mebibytes(pid: int) -> float:
    return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def family(pid: int) -> tuple[int, ...]:
    """A sidecar with its wireguard-go and its relay, and none of its passing tools."""
    children = [
        int(each)
        for path in Path(f"/proc/{pid}/task").glob("*/children")
        for each in path.read_text().split()
    ]
    commands = {child: Path(f"/proc/{child}/cmdline").read_text() for child in children}
    return pid, *(child for child in children if re.search("wireguard-go|egress.relay", commands[child]))


def has_children(pid: int) -> bool:
    return any(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))


def first_child(pid: int) -> int:
    """A sidecar's wireguard-go, which is older than any tool that it is running."""
    return int(Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[0])
