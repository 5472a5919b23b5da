"""`make demo`, which checks its own claims, in the full lab and in the lightest."""

import subprocess
import sys

import pytest

from tests.lab.programs import CHECKOUT

USER_NAMESPACE = ["unshare", "--map-root-user", "--net", "--mount"]


def demo(*wrapper):
    command = [*wrapper, sys.executable, "-m", "tests.lab.demo"]
    result = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, timeout=280)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    return result.stdout


@pytest.mark.kubelet
def test_the_demo_shows_exec_and_a_webhook_failing_working_and_outliving_a_gateway():
    before, _, after = demo().partition("3. Start two gateways")
    assert "stand in" not in before
    assert "failed calling webhook" in before
    assert ("etcdserver" in before, "etcdserver" in after) == (True, False)
    assert after.count("$ kubectl exec backend -- hostname\n     backend\n") == 2
    assert after.count("served by backend.") == 2


def test_the_demo_says_why_it_falls_back():
    output = demo(*USER_NAMESPACE)
    assert "Listeners stand in for the kubelet and the webhook: a kubelet needs root or sudo" in output
    assert output.count("worker-pod answers") == 4
