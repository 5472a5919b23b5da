"""`kubeletdnat doctor`."""

import time
from dataclasses import replace
from functools import partial

from kubeletdnat.cli.terminal import Cell, columns, print_json, print_lines, read_cluster
from kubeletdnat.config import Config
from kubeletdnat.doctor import subject
from kubeletdnat.doctor.diagnosis import diagnose
from kubeletdnat.doctor.findings import Finding, State

_COLOURS = {State.OK: "green", State.WARNING: "yellow", State.BROKEN: "bold red", State.SKIPPED: "dim"}


def main(config: Config, asked: str | None) -> int:
    question, deadline = subject.parse(asked), time.monotonic() + (config.timeout or Config.timeout)
    if config.timeout == Config.timeout:
        # Unless told to wait, ask the API server once: that it is down is an answer.
        config = replace(config, timeout=0)
    if config.role.serves_a_seed:
        from kubeletdnat.doctor.router import diagnose_router  # which needs asyncio

        node, findings = None, diagnose_router(config, asked)
    else:
        node, findings = diagnose(config, question, partial(read_cluster, config, subject.PATIENCE), deadline)
    first = next((step for step, finding in findings.items() if finding.state == State.BROKEN), None)
    if config.output == "json":
        steps = [
            {"step": step, "state": state, "detail": detail, "remedy": remedy or None}
            for step, (state, detail, remedy) in findings.items()
        ]
        about = {"node": node, "target": None if isinstance(question, str | None) else str(question)}
        print_json({"role": config.role, **about, "ok": first is None, "broken": first, "steps": steps})
    else:
        lines = columns(
            [[(state, _COLOURS[state]), step, detail] for step, (state, detail, _) in findings.items()]
        )
        print_lines([*lines, [], *_verdict(findings, first)])
    return 1 if first else 0


def _verdict(findings: dict[str, Finding], first: str | None) -> list[list[Cell]]:
    """The first broken step, or else every warning."""
    steps = [first] if first else [step for step in findings if findings[step].state == State.WARNING]
    lines: list[list[Cell]] = []
    for step in steps:
        state, detail, remedy = findings[step]
        lines.append([(f"{state.capitalize()} at {step}: ", _COLOURS[state]), detail])
        lines += [[remedy]] if remedy else []
    return lines or [[("No step is broken.", "bold green")]]
