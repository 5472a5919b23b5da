"""What can go wrong between us and the kernel."""

NEEDS_NET_ADMIN = "run as uid 0 with the NET_ADMIN capability"


class KernelError(Exception):
    """A read or write of kernel state failed. The message names the cause and, where known, the remedy."""


class TooLargeError(KernelError):
    """The transaction does not fit the netlink buffer, which a user namespace may not enlarge."""


class NotPermittedError(KernelError):
    """We lack a capability."""


class UnavailableError(KernelError):
    """This machine lacks the tool or the kernel support, so we can have no rules there."""
