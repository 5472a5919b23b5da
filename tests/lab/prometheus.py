"""A real Prometheus that scrapes as the shipped PodMonitor says, and holds the shipped rules."""

import http.client
import json
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from . import manifests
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


def _spec(kind: str) -> Object:
    (thing,) = manifests.of_kind(manifests.build("monitoring"), kind)
    return thing["spec"]


class Prometheus:
    """Runs beside the sidecar, which it knows as the pod `hosted/apiserver`."""

    def __init__(self, sidecar: Sidecar) -> None:
        self.host = host = sidecar.host
        (endpoint,) = _spec("PodMonitor")["podMetricsEndpoints"]
        target = {
            "targets": [f"127.0.0.1:{sidecar.port}"],
            "labels": {"namespace": "hosted", "pod": "apiserver"},
        }
        job = {
            "job_name": "podMonitor/monitoring/kubeletdnat/0",
            "metrics_path": endpoint["path"],
            "static_configs": [target],
            "relabel_configs": [
                {"target_label": step["targetLabel"], "replacement": step["replacement"]}
                for step in endpoint["relabelings"]
            ],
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
