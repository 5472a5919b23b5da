"""Container images: ours, built from the Dockerfile, and stand-ins for those that the lab cannot pull."""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from .lab import Lab
from .programs import CHECKOUT, PATH, LabError, find

IMAGE = "localhost/kubeletdnat:lab"

# What debian:12-slim is, as nearly as mmdebstrap can make it.
_BASE_OPTIONS = [
    "--variant=minbase",
    "--dpkgopt=force-unsafe-io",
    *(f"--dpkgopt=path-exclude=/usr/share/{part}/*" for part in ("doc", "info", "locale", "man")),
    "--dpkgopt=path-include=/usr/share/doc/*/copyright",
    # A mirror may be a snapshot, or its clock may differ. Signatures are still checked.
    '--aptopt=Acquire::Check-Valid-Until "false"',
    '--aptopt=Acquire::Check-Date "false"',
    '--aptopt=Acquire::Languages "none"',
    "bookworm",
]
_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


class Images(NamedTuple):
    """Their archives."""

    product: Path
    api_server: Path


def build_once(directory: Path) -> Images:
    """Of the processes that name one directory, the first builds there and the others wait for it."""
    images = Images(directory / "product.tar", directory / "api-server.tar")
    with (directory / "images.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not images.api_server.exists():
            with Lab() as lab:
                builder = Builder(lab.directory)
                shutil.move(builder.product(), images.product)
                shutil.move(builder.stand_in("kube-apiserver"), images.api_server)
    return images


class Builder:
    """buildah, with all its storage in `directory`. Each image goes to an archive that containerd takes."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        # Overlays are much quicker, but not every file system can hold one.
        kind = _run("stat", "--file-system", "--format=%T", directory)
        self._driver = "overlay" if kind in ("ext2/ext3", "xfs", "btrfs") else "vfs"

    def product(self) -> Path:
        """Builds `IMAGE`. It needs Debian's and Python's package registries."""
        (base,) = set(re.findall(r"^FROM (\S+:\S+)", (CHECKOUT / "Dockerfile").read_text(), re.MULTILINE))
        container = self._buildah("from", "scratch")
        self._buildah("add", container, _base(), "/")
        path = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        self._buildah("config", "--env", path, container)
        self._buildah("commit", "--rm", container, base)

        # How this machine reaches its index is mounted, so that it stays out of the image.
        settings = self.directory / "pip.conf"
        settings.write_text(f"[global]\ncert = /run/machine.crt\n{_pip_index()}")
        mounts = [f"--volume={settings}:/etc/pip.conf:ro", f"--volume={_CERTIFICATES}:/run/machine.crt:ro"]
        options = ["--pull-never", "--isolation=chroot", "--network=host", "--jobs=2", f"--tag={IMAGE}"]
        self._buildah("bud", *options, *mounts, CHECKOUT)
        archive = self.directory / "kubeletdnat.tar"
        self._buildah("push", IMAGE, f"docker-archive:{archive}:{IMAGE}")
        return archive

    def stand_in(self, program: str) -> Path:
        """`localhost/<program>:lab`, which holds one of the machine's programs and its libraries."""
        container = self._buildah("from", "scratch")
        root = self.directory / f"{program}-root"
        # A Go program can need the loader though ldd calls it static, and the shell brings that.
        libraries = re.findall(r"(/\S+) \(0x", _run("ldd", find(program), find("sh")))
        for place, source in [(f"/bin/{program}", find(program)), *((path, path) for path in libraries)]:
            _run("install", "-D", source, f"{root}{place}")
        self._buildah("add", container, root, "/")
        self._buildah("config", "--env", "PATH=/bin", container)
        archive = root.with_suffix(".tar")
        self._buildah("commit", "--rm", container, f"docker-archive:{archive}:localhost/{program}:lab")
        return archive

    def _buildah(self, *args: str | Path) -> str:
        storage = [f"--root={self.directory}/root", f"--runroot={self.directory}/run"]
        # In a mount namespace of its own, so that no mount outlives the command.
        command = ["--mount", find("buildah"), *storage, f"--storage-driver={self._driver}", *args]
        return _run("unshare", *command, TMPDIR=str(self.directory))


def _base() -> Path:
    recipe = hashlib.sha256(repr(_BASE_OPTIONS).encode()).hexdigest()[:12]
    archive = CHECKOUT / f".lab/base-{recipe}.tar"
    if not archive.exists():
        draft = archive.with_suffix(f".{os.getpid()}.tar")
        _run("unshare", "--mount", find("mmdebstrap"), *_BASE_OPTIONS, draft)
        draft.replace(archive)
    return archive


def _pip_index() -> str:
    settings = _run(sys.executable, "-m", "pip", "config", "list")
    found = re.findall(r"^(?:global|install|:env:)\.index-url='(.*)'$", settings, re.MULTILINE)
    return f"index-url = {os.environ.get('PIP_INDEX_URL', found[-1])}\n" if found else ""


def _run(program: str, *args: str | Path, **variables: str) -> str:
    result = subprocess.run(
        [find(program), *args],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        env=os.environ | {"PATH": PATH} | variables,
        timeout=900,
    )
    if result.returncode != 0:
        said = f"{result.stdout[-3000:]}{result.stderr[-3000:]}"
        raise LabError(f"`{program} {' '.join(map(str, args))}` exited with {result.returncode}:\n{said}")
    return result.stdout.strip()
