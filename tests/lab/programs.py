"""Where the lab finds the programs that it runs."""

import functools
import os
import shutil
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
SCRIPTS = Path(sys.executable).parent
PATH = os.pathsep.join(
    [
        str(SCRIPTS),
        str(CHECKOUT / ".lab/kubernetes/bin"),
        str(CHECKOUT / ".lab/bin"),  # the image's wireguard-go, ahead of the machine's
        "/usr/sbin:/usr/bin:/sbin:/bin",
        os.environ.get("PATH", ""),
    ]
)


class LabError(Exception):
    """The lab could not do what it was asked to."""


@functools.cache
def find(name: str) -> str:
    """The program's full path. A missing one is an error, so that no test is silently skipped."""
    if path := shutil.which(name, path=PATH):
        return path
    raise LabError(f"{name} is not installed: run `make setup`")
