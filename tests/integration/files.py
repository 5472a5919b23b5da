"""Node files, for tests that need no API server."""

import json
from ipaddress import ip_address

from tests.lab import ACCESS_V4


def from_file(host, *nodes, name="nodes.json"):
    """The flags with which a command reads these Nodes."""
    path = host.directory / name
    path.write_text(json.dumps({"kind": "NodeList", "apiVersion": "v1", "items": nodes}))
    return ["--node-access-network", ACCESS_V4, "--nodes", str(path)]


def fleet(count, internal="10.1.0.1", external="100.64.0.1"):
    """Nodes with only the fields that we read, numbered from these addresses."""
    firsts = {"InternalIP": ip_address(internal), "ExternalIP": ip_address(external)}
    return [
        {
            "metadata": {"name": f"node-{number}"},
            "status": {
                "addresses": [
                    {"type": kind, "address": str(first + number)} for kind, first in firsts.items()
                ]
            },
        }
        for number in range(count)
    ]
