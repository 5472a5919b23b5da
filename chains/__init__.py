"""Netfilter: address translations, and the backends that put them into the kernel.

Nothing here has heard of Kubernetes.
"""
