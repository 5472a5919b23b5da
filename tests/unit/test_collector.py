"""In a process of its own, since the collector is the whole process's."""

import subprocess
import sys

SCRIPT = """
import contextlib, gc, sys, weakref
from kubeletdnat.cli.main import main

with contextlib.suppress(SystemExit):
    main()
module = sys.modules["kubeletdnat.cli.render"]
assert not any(each is vars(module) for each in gc.get_objects())

class Cycle:
    def __init__(self):
        self.itself = self

first = weakref.ref(Cycle())
later = [Cycle() for _ in range(50_000)]
assert first() is None
"""


def test_the_collector_passes_over_modules_and_still_frees_later_garbage():
    command = [sys.executable, "-c", SCRIPT, "render", "--nodes=-", "--node-access-network=10.254.0.0/16"]
    nodes = '{"kind": "List", "items": []}'
    result = subprocess.run(command, input=nodes, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
