"""What the product's costs are compared with. Each runs as a program of its own."""

import base64
import http.client
import json
import ssl
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit


def typed_list(kubeconfig: str) -> None:
    """One `list_node()`, as the kubernetes package's manual does it. Prints its CPU, and the process's."""
    from kubernetes import client, config

    config.load_kube_config(kubeconfig)
    nodes = client.CoreV1Api()
    began = time.process_time()
    nodes.list_node()
    print(time.process_time() - began, time.process_time())


def bare_watch(kubeconfig: str, version: str) -> None:
    """Reads each event, decodes the fields that we use, and does nothing else."""
    import msgspec

    def fields(**types):
        return msgspec.defstruct("Fields", list(types.items()))

    status = fields(
        addresses=list[fields(type=str, address=str)],
        conditions=list[fields(type=str, status=str)],
        daemonEndpoints=fields(kubeletEndpoint=fields(Port=int)),
    )
    metadata = fields(name=str, resourceVersion=str, creationTimestamp=str)
    decode = msgspec.json.Decoder(fields(type=str, object=fields(metadata=metadata, status=status))).decode

    config = json.loads(Path(kubeconfig).read_text())
    cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
    tls = ssl.create_default_context(cadata=base64.b64decode(cluster["certificate-authority-data"]).decode())
    connection = http.client.HTTPSConnection(urlsplit(cluster["server"]).netloc, context=tls)
    headers = {"Authorization": f"Bearer {user['token']}"}
    connection.request("GET", f"/api/v1/nodes?watch=true&resourceVersion={version}", headers=headers)
    response, pending = connection.getresponse(), b""
    print("watching", flush=True)
    while piece := response.read1(65536):
        *lines, pending = (pending + piece).split(b"\n")
        for line in lines:
            decode(line)


if __name__ == "__main__":
    {"typed-list": typed_list, "bare-watch": bare_watch}[sys.argv[1]](*sys.argv[2:])
