"""What `plan` and `status` both start from."""

from typing import NamedTuple

from chains.errors import KernelError
from kubeletdnat.cli.terminal import read_cluster
from kubeletdnat.config import Config
from kubeletdnat.doctor.members import Leases
from kubeletdnat.plan.desired import Desired
from kubeletdnat.plan.observations import Observations
from kubeletdnat.sync import inspection
from kubeletdnat.sync.inspection import KernelState
from kubeletdnat.sync.kernel import open_kernel


class Inspection(NamedTuple):
    desired: Desired
    status: KernelState
    leases: Leases


def inspect(config: Config) -> Inspection:
    snapshot = read_cluster(config)
    kernel = open_kernel(config)
    desired, status = inspection.inspect(config, kernel, Observations.of_snapshot(snapshot))
    for failure in status.failures.values():
        raise KernelError(failure)
    return Inspection(desired, status, Leases.of(snapshot, config, kernel.public_key))
