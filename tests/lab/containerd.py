"""A real containerd that runs containers without cgroups."""

import json
import re
from pathlib import Path

from . import busybox
from .host import Host
from .nodes import Object
from .programs import find
from .waiting import eventually

SOCKET = "/run/containerd/containerd.sock"
CNI_PLUGINS = Path("/usr/lib/cni")

_CONFIG = """
version = 2
# The opt plugin would make /opt/containerd on the machine.
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image}"
restrict_oom_score_adj = true
disable_apparmor = true

[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{plugins}"
conf_dir = "{networks}"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options.BinaryName = "{runtime}"
"""


class Containerd:
    """Needs a host with its own /run and /var/lib."""

    def __init__(self, host: Host, pod_cidr: str) -> None:
        self.host = host
        networks = host.directory / "cni"
        networks.mkdir()
        everywhere = "::/0" if ":" in pod_cidr else "0.0.0.0/0"
        ipam = {"type": "host-local", "subnet": pod_cidr, "routes": [{"dst": everywhere}]}
        network = {"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": ipam}]}
        (networks / "pods.conflist").write_text(json.dumps(network))
        runtime = host.shim("crun-without-cgroups", f'exec {find("crun")} --cgroup-manager=disabled "$@"')
        config = host.directory / "containerd.toml"
        config.write_text(
            _CONFIG.format(image=busybox.IMAGE, plugins=CNI_PLUGINS, networks=networks, runtime=runtime)
        )
        self.process = host.spawn("containerd", "--config", config)
        self.process.wait_for_output("containerd successfully booted")
        self.import_image(busybox.write_archive(host.directory / "busybox.tar"))

    def kill(self, pod: Object) -> None:
        """Its containers, now: a kubelet does not shorten a grace period that has begun."""
        tasks = ["ctr", "--namespace=k8s.io", "tasks"]
        own = {each.get("containerID", "").rpartition("/")[2] for each in pod["status"]["containerStatuses"]}

        def running() -> set[str]:
            return own & set(
                re.findall(r"^(\w+) .*RUNNING", self.host.run(*tasks, "list").stdout, re.MULTILINE)
            )

        for task in running():
            self.host.run(*tasks, "kill", "--signal=KILL", task, check=False)  # it may just have ended
        eventually(running, equals=set())

    def import_image(self, archive: Path, *names: str) -> None:
        images = ["ctr", "--namespace=k8s.io", "images"]
        said = self.host.run(*images, "import", archive.resolve(), timeout=300).stdout
        if names:
            self.host.run(*images, "tag", re.search(r"unpacking (\S+)", said)[1], *names)
