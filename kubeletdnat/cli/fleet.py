"""`kubeletdnat fleet`."""

from kubeletdnat.cli.terminal import Cell, print_json, print_lines, table
from kubeletdnat.cluster import watch
from kubeletdnat.cluster.pods import LABEL, PODS
from kubeletdnat.cluster.snapshot import connect
from kubeletdnat.config import Config
from kubeletdnat.doctor.findings import count
from kubeletdnat.doctor.fleet import Row, survey


def main(config: Config) -> int:
    client = connect(config)
    rows = survey(client, list(watch.list_all(client, PODS, config.timeout).values()))
    broken = sum(row.is_broken for row in rows)
    if config.output == "json":
        print_json({"ok": not broken, "controlPlanes": list(map(_document, rows))})
    elif rows:
        lines = table("CONTROL-PLANE STATE REPLICAS GATEWAYS NODES VERSION PROBLEM", map(_cells, rows))
        print_lines([*lines, [], [f"Broken: {broken} of {count(len(rows), 'control plane')}."]])
    else:
        print(f"No control plane's pod has the label {LABEL}=true at {client.server}.")
    return 1 if broken else 0


def _state(row: Row) -> tuple[str, str]:
    return (
        ("broken", "bold red") if row.is_broken else ("warning", "yellow") if row.problem else ("ok", "green")
    )


def _cells(row: Row) -> list[Cell]:
    shares = (row.working, row.replicas), (row.answering, row.gateways), (row.reachable, row.nodes)
    problem = row.problem
    return [
        row.name,
        _state(row),
        *("-" if whole is None else f"{'?' if part is None else part}/{whole}" for part, whole in shares),
        ",".join(row.versions) or "-",
        f"{problem.name} in {problem.pod.partition('/')[2]}: {problem.detail}" if problem else "",
    ]


def _document(row: Row) -> dict[str, object]:
    problem = row.problem
    return {
        "name": row.name,
        "namespace": row.name.partition("/")[0],
        "state": _state(row)[0],
        "replicas": {"working": row.working, "total": row.replicas},
        "gateways": {"answering": row.answering, "total": row.gateways},
        "nodes": {"reachable": row.reachable, "total": row.nodes},
        "versions": row.versions,
        "problem": problem and {"reason": problem.name, "detail": problem.detail, "pod": problem.pod},
    }
