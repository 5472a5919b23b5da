"""Borrowing the settings of the sidecar that runs beside us, so that `kubectl exec` needs no arguments."""

import contextlib
import os
from pathlib import Path

from kubeletdnat.cli import kubermatic, parser
from kubeletdnat.config.sources import Given
from kubeletdnat.errors import InputError

_SETTINGS = (
    "KUBELETDNAT_",
    "KUBECONFIG",
    "KUBERNETES_SERVICE_",
    "NODE_NAME",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
)
_FILES = ("kubeconfig", "key_file")


def adopt_sidecar() -> Given:
    """Its flags, if there is one. Its environment fills the gaps in ours."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, InputError):
            words = [os.fsdecode(word) for word in (process / "cmdline").read_bytes().split(b"\0")[:-1]]
            if (arguments := _sidecar_arguments(words)) and _is_beside_us(process):
                given = parser.parse(arguments).given
                for name in _FILES:
                    if name in given:
                        given[name] = [str((process / "cwd").readlink() / given[name][-1])]
                for entry in (process / "environ").read_bytes().split(b"\0"):
                    name, _, value = os.fsdecode(entry).partition("=")
                    if name.upper().startswith(_SETTINGS):
                        os.environ.setdefault(name, value)
                return given
    return {}


def _sidecar_arguments(words: list[str]) -> list[str]:
    """The program's name follows the interpreter and its options."""
    for position, word in enumerate(words[:4]):
        rest = words[position + 1 :]
        if Path(word).name == "kubeletdnat-controller":
            rest = kubermatic.translate(rest)
        elif Path(word).name != "kubeletdnat":
            continue
        return rest if rest[:1] == ["run"] and not {"-h", "--help"} & set(rest) else []
    return []


def _is_beside_us(process: Path) -> bool:
    """The same network, and also the same user and files: a kubeconfig can name a program to run."""
    same = all(
        os.path.samefile(process / part, f"/proc/self/{part}") for part in ("ns/net", "ns/user", "root")
    )
    return same and process.stat().st_uid == os.geteuid()
