"""`kubeletdnat doctor`."""

from dataclasses import replace
from functools import partial

from kubeletdnat.cli.terminal import Cell, columns, print_json, print_lines, read_cluster
from kubeletdnat.config import Config
from kubeletdnat.doctor.diagnosis import diagnose
from kubeletdnat.doctor.findings import State

_COLOURS = {State.OK: "green", State.WARNING: "yellow", State.BROKEN: "bold red", State.SKIPPED: "dim"}


def main(config: Config, node: str | None) -> int:
    if config.timeout == Config.timeout:
        # Unless told to wait, ask the API server once: that it is down is an answer.
        config = replace(config, timeout=0)
    findings = diagnose(config, node, partial(read_cluster, config))
    first = next((step for step, finding in findings.items() if finding.state == State.BROKEN), None)
    if config.output == "json":
        steps = [
            {"step": step, "state": state, "detail": detail, "remedy": remedy or None}
            for step, (state, detail, remedy) in findings.items()
        ]
        print_json({"role": config.role, "node": node, "ok": first is None, "broken": first, "steps": steps})
    else:
        lines = columns(
            [[(state, _COLOURS[state]), step, detail] for step, (state, detail, _) in findings.items()]
        )
        verdict: list[list[Cell]] = [[("No step is broken.", "bold green")]]
        if first:
            verdict = [
                [(f"Broken at {first}: ", "bold red"), findings[first].detail],
                [findings[first].remedy],
            ]
        else:
            verdict += [[f"{step}: {finding.remedy}"] for step, finding in findings.items() if finding.remedy]
        print_lines([*lines, [], *verdict])
    return 1 if first else 0
