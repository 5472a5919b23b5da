"""The egress socket, at which the API server asks for each connection to the hosted cluster.

The relay answers it from a process of its own, so that no call waits for the sidecar's interpreter.
"""
