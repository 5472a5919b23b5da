"""A container image made from the machine's busybox, since the lab can pull none."""

import hashlib
import io
import json
import platform
import re
import subprocess
import tarfile
from collections.abc import Mapping
from pathlib import Path

from .programs import find

IMAGE = "localhost/busybox:lab"


def write_archive(path: Path) -> Path:
    """Writes the image as `docker save` would. It sleeps by default, so it is also the sandbox image."""
    busybox = find("busybox")
    # A static busybox has no libraries, and then ldd fails.
    libraries = re.findall(r"/\S+", subprocess.run(["ldd", busybox], capture_output=True, text=True).stdout)
    applets = subprocess.run([busybox, "--list"], capture_output=True, text=True, check=True).stdout.split()
    files = {"bin/busybox": Path(busybox).read_bytes()} | {
        lib[1:]: Path(lib).read_bytes() for lib in libraries
    }
    layer = _tar(files, symlinks={f"bin/{applet}": "busybox" for applet in applets if applet != "busybox"})
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine()),
        "os": "linux",
        "config": {"Cmd": ["sleep", "2147483647"], "Env": ["PATH=/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    documents = {"config.json": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()}
    path.write_bytes(_tar({"layer.tar": layer, **documents}, symlinks={}))
    return path


def _tar(files: Mapping[str, bytes], symlinks: Mapping[str, str]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(data), 0o755
            archive.addfile(entry, io.BytesIO(data))
        for name, target in symlinks.items():
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            archive.addfile(entry)
    return buffer.getvalue()
