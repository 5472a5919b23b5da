"""Waits until the DaemonSet kubeletdnat-cleanup is ready. Helm waits for a hook only if that is a Job."""

import json
import sys
import time

from kubeletdnat.cluster.api.client import Client
from kubeletdnat.errors import ApiError


def trouble(namespace: str) -> str | None:
    path = f"/apis/apps/v1/namespaces/{namespace}/daemonsets/kubeletdnat-cleanup"
    try:
        status = json.loads(client.call("GET", path, timeout=5))["status"]
    except ApiError as error:
        return str(error)  # an uninstall has just restarted the API server
    left = status["desiredNumberScheduled"] - status["numberReady"]
    if left or not status.get("observedGeneration"):
        return f"{left} of {status['desiredNumberScheduled']} nodes were not cleaned: see docs/upgrading.md"
    return None


client = Client(kubeconfig=None, context=None, master=None)
deadline = time.monotonic() + int(sys.argv[2])
while found := trouble(sys.argv[1]):
    if time.monotonic() > deadline:
        sys.exit(found)
    time.sleep(1)
