"""A short soak on every backend. `make soak` is the long one."""

import subprocess
import sys
from pathlib import Path

from tests.lab import BACKENDS
from tests.soak.faults import FAULTS
from tests.soak.run import schedule

ROOT = Path(__file__).parents[2]
FAULTS_EACH = 12
SEED = 549


def python(*args):
    return subprocess.run([sys.executable, *args], cwd=ROOT, capture_output=True, text=True)


def test_a_short_soak_passes_on_every_backend():
    result = python("-m", "tests.soak", f"--seed={SEED}", f"--faults={FAULTS_EACH * len(BACKENDS)}")
    assert result.returncode == 0, result.stdout + result.stderr
    for backend in BACKENDS:
        assert f"{backend}: passed {FAULTS_EACH} faults" in result.stdout


def test_the_short_soak_deals_every_fault_and_kills_each_backend_in_mid_write():
    """If a change to the faults fails this, choose another seed."""
    dealt = [{fault.name for fault in schedule(backend, FAULTS_EACH, SEED)} for backend in BACKENDS]
    assert set.union(*dealt) == {fault.name for fault in FAULTS}
    assert "killed in mid-write" in set.intersection(*dealt)


def test_the_soak_imports_none_of_the_product():
    modules = python("-c", "import sys, tests.soak.__main__; print(*sys.modules)").stdout.split()
    assert "tests.soak.oracle" in modules
    assert not {"chains", "kubeletdnat"} & set(modules)
