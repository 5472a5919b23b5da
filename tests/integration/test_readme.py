"""The manual's transcripts are what the commands print."""

import re
import shlex

from tests.lab.programs import CHECKOUT

MANUAL = "".join((CHECKOUT / "docs" / page).read_text() for page in ("tunnels.md", "troubleshooting.md"))


def transcript(command):
    """The arguments that the manual gives this command, and the output that it shows."""
    found = re.search(rf"^\$ .*kubeletdnat ({command}\b.*)\n([^`]*)```", MANUAL, re.MULTILINE)
    return shlex.split(found[1]), found[2]


def test_render(host):
    arguments, shown = transcript("render")
    result = host.kubeletdnat(*arguments, cwd=CHECKOUT)
    assert (result.stdout, result.stderr) == (shown, "")


def test_plan(api, pod, flags):
    api.add_node("worker", "10.1.1.11", "192.0.2.101")
    pod.kubeletdnat("reconcile", *flags)
    api.set_addresses("worker", "10.1.1.12", "192.0.2.101")
    api.add_node("worker-2", "10.2.1.12")

    arguments, shown = transcript("plan")
    assert pod.kubeletdnat(*arguments, env={"KUBECONFIG": api.kubeconfig()}).stdout == shown


def test_doctor(topology, pod, flags):
    topology.add_node("worker", "10.1.1.11", "192.0.2.101")
    pod.sidecar(*flags).wait_ready()
    topology.tunnel.down()

    arguments, shown = transcript("doctor")
    assert pod.kubeletdnat(*arguments, check=False).stdout == shown
