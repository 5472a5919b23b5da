"""A real Prometheus that scrapes as the shipped PodMonitor says, and holds the shipped rules."""

import http.client
import json
import re
from collections.abc import Mapping
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlencode

from . import manifests
from .host import Host
from .nodes import Object
from .product import Sidecar
from .programs import LabError

_PORT = 9090


def rules() -> list[Object]:
    return [rule for group in _spec("PrometheusRule")["groups"] for rule in group["rules"]]


def write_rules(directory: Path) -> Path:
    """What the operator would make of the PrometheusRule."""
    path = directory / "rules.json"
    path.write_text(json.dumps(_spec("PrometheusRule")))
    return path


def dashboard() -> Object:
    (files,) = manifests.of_kind(manifests.build("monitoring"), "ConfigMap")
    return json.loads(files["data"]["kubeletdnat.json"])


@cache
def panels() -> dict[str, Object]:
    return {panel["title"]: panel for panel in dashboard()["panels"]}


def queries() -> list[str]:
    """Those of the dashboard's panels, and each series that an alert reads."""
    found = [target["expr"] for panel in panels().values() for target in panel["targets"]]
    for rule in rules():
        selectors = re.findall(r"\b(?:up|kubeletdnat_\w+)(?:\{.*?\})?", rule["expr"])
        assert selectors, rule["alert"]
        found += selectors
    return found


def _spec(kind: str) -> Object:
    (thing,) = manifests.of_kind(manifests.build("monitoring"), kind)
    return thing["spec"]


class Prometheus:
    def __init__(self, host: Host, targets: Mapping[str, Mapping[str, str]]) -> None:
        """By address and port, what Kubernetes tells of each pod: `namespace`, `pod_name` and the like."""
        self.host = host
        (endpoint,) = _spec("PodMonitor")["podMetricsEndpoints"]
        # The operator adds these two.
        steps = [
            {"targetLabel": "namespace", "sourceLabels": ["__meta_kubernetes_namespace"]},
            {"targetLabel": "pod", "sourceLabels": ["__meta_kubernetes_pod_name"]},
            *endpoint["relabelings"],
        ]
        job = {
            "job_name": "podMonitor/monitoring/kubeletdnat/0",
            "metrics_path": endpoint["path"],
            "static_configs": [
                {"targets": [target], "labels": {f"__meta_kubernetes_{key}": told[key] for key in told}}
                for target, told in targets.items()
            ],
            "relabel_configs": [{key.replace("L", "_l"): step[key] for key in step} for step in steps],
        }
        config = host.directory / "prometheus.json"
        document = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(write_rules(host.directory))],
            "scrape_configs": [job],
        }
        config.write_text(json.dumps(document))
        options = [f"--storage.tsdb.path={host.directory}/tsdb", f"--web.listen-address=127.0.0.1:{_PORT}"]
        self.process = host.spawn("prometheus", f"--config.file={config}", *options)
        self.process.wait_for_output("Server is ready to receive web requests")
        self.process.wait_until(lambda: self.query("up == 1"), 120)

    @classmethod
    def beside(cls, sidecar: Sidecar) -> Self:
        """Which it knows as the pod `hosted/apiserver`."""
        return cls(
            sidecar.host, {f"127.0.0.1:{sidecar.port}": {"namespace": "hosted", "pod_name": "apiserver"}}
        )

    def ask(self, expression: str) -> list[tuple[dict[str, str], float]]:
        """One of the dashboard's, for all pods."""
        variables = {"$namespace": ".*", "$pod": ".*", "$__rate_interval": "5m"}
        return self.query(re.sub(r"\$\w+", lambda name: variables[name[0]], expression))

    def colour(self, title: str) -> str | None:
        """Of one of the dashboard's tiles."""
        tile = panels()[title]
        steps = tile["fieldConfig"]["defaults"]["thresholds"]["steps"]
        for _, value in self.ask(tile["targets"][0]["expr"]):
            return [step["color"] for step in steps if (step["value"] or 0) <= value][-1]
        return None

    def query(self, expression: str) -> list[tuple[dict[str, str], float]]:
        found = self.get(f"query?{urlencode({'query': expression})}")["result"]
        return [(series["metric"], float(series["value"][1])) for series in found]

    def get(self, path: str) -> Any:
        with closing(http.client.HTTPConnection("127.0.0.1", _PORT)) as connection:
            connection.sock = self.host.dial("127.0.0.1", _PORT, 60)
            connection.request("GET", f"/api/v1/{path}")
            answer = json.load(connection.getresponse())
        if answer["status"] != "success":
            raise LabError(f"Prometheus: {path}: {answer['error']}")
        return answer["data"]
