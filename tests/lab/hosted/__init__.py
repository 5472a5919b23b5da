"""A hosted cluster as users have it, on the same pod and Service networks as its seed. See ../README.md."""

from .cluster import HostedCluster
from .probes import PROBES

__all__ = ["PROBES", "HostedCluster"]
