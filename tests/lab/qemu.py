"""Runs the mesh on the kernel's own WireGuard, where this machine has none: `python -m tests.lab.qemu`.

It boots Debian's kernel under software emulation, with no network device and with this machine's files as
a read-only root. It needs the packages qemu-system-x86 and busybox-static. Arguments go to pytest.
"""

import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .programs import CHECKOUT, LabError, find

_KERNEL = CHECKOUT / ".lab/kernel"
_TEST = "tests/integration/test_mesh_files.py"
_ROOT_MODULES = ("virtio_pci", "9pnet_virtio", "9p")
_LONGEST_RUN = 3600
_VERDICT = "pytest exited with"

_INIT = """#!/busybox sh
set -e
for module in {modules}; do /busybox insmod /$module; done
/busybox mkdir /new
/busybox mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 root /new
exec /busybox switch_root /new /bin/sh -c {guest}
"""

# The kernel asks for modules as it needs them. They are not in /lib/modules, hence the chroot.
_GUEST = """
export PATH=/usr/sbin:/usr/bin:/sbin:/bin PYTHONDONTWRITEBYTECODE=1 LAB_KERNEL_WIREGUARD=1
mount -n -t proc proc /proc; mount -n -t sysfs sysfs /sys; mount -n -t devtmpfs dev /dev
ln -s /proc/self/fd /dev/fd; ln -s /proc/self/fd/0 /dev/stdin
mount -n -t tmpfs tmpfs /run; mkdir /dev/shm; mount -n -t tmpfs tmpfs /dev/shm; export TMPDIR=/dev/shm
printf '#!/bin/sh\\nexec /usr/sbin/chroot %s /busybox modprobe "$@"\\n' {kernel} > /dev/modprobe
chmod +x /dev/modprobe; echo /dev/modprobe > /proc/sys/kernel/modprobe
cd {checkout}; uname -sr
{pytest}
echo "{verdict} $?"
{kernel}/busybox poweroff -f
"""


def unpack_kernel() -> Path:
    """Downloads Debian's current kernel once, without installing it. Gives its image."""
    if not (_KERNEL / "busybox").exists():
        depends = _run("apt-cache", "depends", "linux-image-amd64")
        if not (package := re.search(r"Depends: linux-image-(\S+)", depends)):
            raise LabError("apt knows no linux-image-amd64: run `apt-get update`")
        _KERNEL.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:
            _run("apt-get", "download", f"linux-image-{package[1]}", cwd=folder)
            _run("dpkg-deb", "--extract", *Path(folder).glob("*.deb"), _KERNEL)
        _run("busybox", "depmod", "-b", _KERNEL, package[1])
        shutil.copy(find("busybox"), _KERNEL)
    return next(_KERNEL.glob("boot/vmlinuz-*"))


def modules_for_root() -> list[Path]:
    """Each after those that it needs."""
    (index,) = _KERNEL.glob("lib/modules/*/modules.dep")
    needs = {path: rest.split() for path, _, rest in (line.partition(":") for line in index.open())}

    def in_order(path: str) -> list[str]:
        return [*(earlier for needed in needs[path] for earlier in in_order(needed)), path]

    paths = [one for path in needs if Path(path).stem in _ROOT_MODULES for one in in_order(path)]
    return [index.parent / path for path in dict.fromkeys(paths)]


def write_initramfs(folder: Path, pytest: list[str]) -> Path:
    modules = modules_for_root()
    for file in [*modules, _KERNEL / "busybox"]:
        shutil.copy(file, folder)
    guest = _GUEST.format(
        kernel=shlex.quote(str(_KERNEL)),
        checkout=shlex.quote(str(CHECKOUT)),
        pytest=shlex.join(pytest),
        verdict=_VERDICT,
    )
    init = folder / "init"
    init.write_text(_INIT.format(modules=" ".join(file.name for file in modules), guest=shlex.quote(guest)))
    init.chmod(0o755)
    names = "".join(f"{file.name}\n" for file in folder.iterdir())
    _run("busybox", "cpio", "-o", "-H", "newc", "-F", "initramfs", input=names, cwd=folder)
    return folder / "initramfs"


def main(arguments: list[str]) -> int:
    if not (qemu := shutil.which("qemu-system-x86_64")):
        raise LabError("QEMU is not installed: run `scripts/apt-install qemu-system-x86` as root")
    image = unpack_kernel()
    pytest = [sys.executable, "-m", "pytest", "-v", "--color=no", "-pno:cacheprovider"]
    pytest += [f"--timeout={_LONGEST_RUN}", *(arguments or [_TEST])]
    with tempfile.TemporaryDirectory() as folder:
        command = [
            *("nice", "timeout", "--foreground", str(_LONGEST_RUN), qemu),
            *("-accel", "tcg", "-m", "2G", "-no-reboot"),
            *("-nodefaults", "-nic", "none", "-display", "none", "-serial", "stdio"),
            *("-kernel", image, "-initrd", write_initramfs(Path(folder), pytest)),
            *("-append", "console=ttyS0 quiet panic=-1"),
            *("-virtfs", "local,path=/,mount_tag=root,security_model=none,readonly=on,multidevs=remap"),
        ]
        has_passed = False
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as machine:
            for line in (raw.decode(errors="replace").rstrip() for raw in machine.stdout):
                print(line, flush=True)
                has_passed |= line == f"{_VERDICT} 0"
    return 0 if has_passed else 1


def _run(program: str, *args: str | Path, **options: object) -> str:
    command = [find(program), *args]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, **options).stdout


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
