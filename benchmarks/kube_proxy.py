"""The real kube-proxy, with one single-endpoint Service for each of our nodes."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from ipaddress import IPv4Address

from benchmarks.fleet import contiguous, make_pod
from benchmarks.meters import cpu_seconds, has_children
from benchmarks.stopwatch import Lap, Stopwatch
from tests.lab import ApiServer, Host, Lab, eventually, find

MODES = ("iptables", "nftables")
SERVICE_RANGE = "10.96.0.0/16"
_SERVICES = "/api/v1/namespaces/default/services"
_SLICES = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices"


def _endpoints(address: str) -> list[object]:
    return [{"addresses": [address], "conditions": {"ready": True}}]


def add_services(api: ApiServer, count: int) -> None:
    def add(number: int) -> None:
        name, port = f"service-{number}", {"port": 10250, "protocol": "TCP"}
        spec = {"clusterIP": str(IPv4Address("10.96.1.0") + number), "ports": [port]}
        api.request("POST", _SERVICES, {"metadata": {"name": name}, "spec": spec})
        metadata = {"name": name, "labels": {"kubernetes.io/service-name": name}}
        body = {"addressType": "IPv4", "ports": [port], "endpoints": _endpoints(contiguous(number))}
        api.request("POST", _SLICES, {"metadata": metadata, **body})

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(add, range(count)))


def laps(api: ApiServer, mode: str, count: int, samples: int) -> list[Lap]:
    with Lab() as lab:
        pod, _ = make_pod(lab, api)
        config = {
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "clientConnection": {"kubeconfig": str(api.admin_kubeconfig)},
            "hostnameOverride": "node-0",
            "mode": mode,
            # No periodic full sync gets in the way of a timed one.
            mode: {"minSyncPeriod": "1ms", "syncPeriod": "1h"},
            # Zeroes keep it from changing settings of the whole machine.
            "conntrack": {
                "maxPerCore": 0,
                "min": 0,
                "tcpEstablishedTimeout": "0s",
                "tcpCloseWaitTimeout": "0s",
            },
            "oomScoreAdj": 0,
        }
        (pod.directory / "proxy.json").write_text(json.dumps(config))
        proxy = pod.spawn(find("kube-proxy"), "--config=proxy.json", "--v=2")
        proxy.wait_until(lambda: 'SyncProxyRules complete" ipFamily="IPv4"' in proxy.output(), timeout=600)
        result = []
        with closing(Stopwatch(api, _SLICES, pod)) as stopwatch:
            for sample in range(samples):
                _settle(pod)
                address = str(IPv4Address("10.7.0.1") + sample + 1000 * MODES.index(mode))
                path = f"{_SLICES}/service-{sample * 37 % count}"
                result.append(stopwatch.time_patch(path, {"endpoints": _endpoints(address)}, address))
        return result


def _settle(pod: Host) -> None:
    """Waits until neither it nor its tools use the CPU, so that no change queues behind the last."""
    (proxy,) = pod.processes

    def is_idle() -> bool:
        before = cpu_seconds(proxy.pid)
        time.sleep(0.15)
        return cpu_seconds(proxy.pid) - before < 0.005 and not has_children(proxy.pid)

    eventually(is_idle, timeout=120)
