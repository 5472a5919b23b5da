"""Borrowing the settings of the sidecar that runs beside us, so that `kubectl exec` needs no arguments."""

import contextlib
import os
from pathlib import Path

from kubeletdnat.cli import kubermatic, parser
from kubeletdnat.config.sources import Given, is_set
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
_FILES = ("kubeconfig", "key_file", "egress_socket")
# A sidecar has one of these. What has none is a pager on our script, say.
_SIGNS = ("access_networks", "egress_socket", "gateway_image", "wireguard", "role")
_ITS_OWN = ("log_debug", "log_format")


def adopt_sidecar() -> Given:
    """Its flags, if there is one. Its environment fills the gaps in ours."""
    for process in sorted(Path("/proc").glob("[0-9]*"), key=lambda path: int(path.name)):
        with contextlib.suppress(OSError, InputError):
            if not ((command := _command(_strings(process / "cmdline"))) and _is_beside_us(process)):
                continue
            entries = (entry.partition("=") for entry in _strings(process / "environ"))
            environment = {name: value for name, _, value in entries if name.upper().startswith(_SETTINGS)}
            given = _flags(*command, environment)
            if given is None or not any(name in given or is_set(name, environment) for name in _SIGNS):
                continue
            for name in given.keys() & _FILES:
                given[name] = [str((process / "cwd").readlink() / given[name][-1])]
            for name, value in environment.items():
                os.environ.setdefault(name, value)
            return {name: texts for name, texts in given.items() if name not in _ITS_OWN}
    return {}


def _strings(file: Path) -> list[str]:
    return [os.fsdecode(string) for string in file.read_bytes().split(b"\0")[:-1]]


def _command(words: list[str]) -> tuple[str, list[str]] | None:
    """Our program's name, which follows the interpreter and its options, and its arguments."""
    for position, word in enumerate(words[:4]):
        if (name := Path(word).name) in ("kubeletdnat", "kubeletdnat-controller"):
            return name, words[position + 1 :]
    return None


def _flags(program: str, arguments: list[str], environment: dict[str, str]) -> Given | None:
    """None for any command but `run` and `router`."""
    is_controller = program == "kubeletdnat-controller"
    words = kubermatic.translate(arguments) if is_controller else arguments
    if words[:1] not in (["run"], ["router"]) or {"-h", "--help"} & set(words):
        return None
    return (kubermatic.parse(arguments, environment) if is_controller else parser.parse(arguments)).given


def _is_beside_us(process: Path) -> bool:
    """The same network, and also the same user and files: a kubeconfig can name a program to run."""
    same = all(
        os.path.samefile(process / part, f"/proc/self/{part}") for part in ("ns/net", "ns/user", "root")
    )
    return same and process.stat().st_uid == os.geteuid()
