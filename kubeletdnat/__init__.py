"""Lets a hosted Kubernetes control plane reach kubelets in a private network.

To know the program, read `cluster.node`, `plan.planner`, `sync` and `controller`, in that order.
"""

__version__ = "0.1.0"
