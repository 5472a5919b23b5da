"""`make demo`, which checks its own claims, in the full lab and in the lightest."""

import subprocess
import sys

import pytest

from tests.lab.programs import CHECKOUT


def demo(*wrapper):
    command = [*wrapper, sys.executable, "-m", "tests.lab.demo"]
    result = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, timeout=280)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    return result.stdout


@pytest.mark.kubelet
def test_the_demo_shows_kubectl_exec_through_openvpn():
    output = demo()
    assert "stands in" not in output
    assert "$ kubectl exec hello -- hostname\n     hello\n" in output


def test_the_demo_says_why_it_falls_back():
    hide_tun = '[ ! -d /dev/net ] || mount -n -t tmpfs tmpfs /dev/net; exec "$@"'
    output = demo("unshare", "--map-root-user", "--net", "--mount", "sh", "-ec", hide_tun, "sh")
    assert "A veth pair stands in for the VPN: OpenVPN cannot open /dev/net/tun" in output
    assert "A listener stands in for the kubelet: a kubelet needs root or sudo" in output
    assert "10.1.1.11:10250: worker answers" in output
