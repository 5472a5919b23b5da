"""For `plan` and `status`, which say nothing unless all could be read."""

from chains.errors import KernelError
from kubeletdnat.cli.terminal import read_cluster
from kubeletdnat.config import Config
from kubeletdnat.doctor.inspection import Inspection
from kubeletdnat.sync.kernel import open_kernel


def inspect(config: Config) -> Inspection:
    snapshot = read_cluster(config)
    seen = Inspection(config, open_kernel(config), snapshot)
    for failure in seen.status.failures.values():
        raise KernelError(failure)
    return seen
