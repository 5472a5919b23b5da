"""The released code, taken from git, to run beside the checkout's."""

import configparser
import os
import subprocess
import sys
import tempfile
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path

from .programs import CHECKOUT, SCRIPTS, LabError, find

OLD, NEW = VERSIONS = ("release", "checkout")
COMMIT = "244238c"
DEFAULT = OLD if os.environ.get("LAB_RELEASE") == "1" else NEW

# The same interpreter has the checkout installed, and would quietly fall back on it.
_ENTRY_POINT = """\
#!{python}
import sys
from pathlib import Path

root = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(root))
import chains, kubeletdnat

for package in (chains, kubeletdnat):
    assert Path(package.__file__).is_relative_to(root), f"{{package.__file__}} is not the release"
from {module} import {function}

sys.exit({function}())
"""


def tree(version: str) -> Path:
    """The top folder of a version's source."""
    return CHECKOUT if version == NEW else _unpacked()


def scripts(version: str) -> Path:
    """The folder of a version's entry points."""
    return SCRIPTS if version == NEW else tree(version) / "bin"


def entry_points(source: Path) -> dict[str, str]:
    """Each program that installing this source gives, and its `module:function`."""
    settings = configparser.ConfigParser()
    settings.read(source / "setup.cfg")
    lines = settings["options.entry_points"]["console_scripts"].strip().splitlines()
    return dict(line.split(" = ") for line in lines)


def unpack(repository: Path, folder: Path) -> None:
    """Fills an empty folder with the release, and its bin/ with entry points for our interpreter."""
    archive = subprocess.run([find("git"), "archive", COMMIT], cwd=repository, capture_output=True)
    if archive.returncode != 0:
        raise LabError(
            f"cannot take the release, commit {COMMIT}, from {repository}: {archive.stderr.decode().strip()}."
            " It needs the whole history: in a shallow clone, run `git fetch --unshallow`"
        )
    subprocess.run([find("tar"), "-x", "--no-same-owner"], cwd=folder, input=archive.stdout, check=True)
    (folder / "bin").mkdir()
    for name, target in entry_points(folder).items():
        module, function = target.split(":")
        script = folder / "bin" / name
        script.write_text(_ENTRY_POINT.format(python=sys.executable, module=module, function=function))
        script.chmod(0o755)


@cache
def _unpacked() -> Path:
    # One for each virtual environment, since its entry points name the interpreter.
    folder = (CHECKOUT / ".lab").resolve() / f"release-{COMMIT}-{zlib.crc32(sys.prefix.encode()):x}"
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (draft := Path(scratch, "release")).mkdir()
            unpack(CHECKOUT, draft)
            with suppress(OSError):  # another pytest worker was quicker
                draft.rename(folder)
    return folder
