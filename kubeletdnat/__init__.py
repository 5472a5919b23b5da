"""Lets a hosted Kubernetes control plane reach kubelets in a private network.

To know the program, read `cluster.node`, `plan.mapping`, `sync.round` and `controller.loop`, in that order.
"""

__version__ = "0.2.0"
