"""One writer at a time in a network namespace.

The lock is a flock on the namespace itself. So it spans the containers of a pod, needs no writable
file, and ends with its holder.
"""

import contextlib
import fcntl
import os
import threading
import time

from chains.errors import KernelError

WAIT_SECONDS = 30.0

_held = threading.local()


def held_descriptors() -> tuple[int, ...]:
    """What a child must inherit to share this thread's lock."""
    return getattr(_held, "descriptors", ())


class WriterLock:
    def __init__(self) -> None:
        self._descriptor = os.open("/proc/thread-self/ns/net", os.O_RDONLY)

    def __enter__(self) -> None:
        deadline = time.monotonic() + WAIT_SECONDS
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline:
                raise KernelError(
                    f"another writer has held this network namespace for {WAIT_SECONDS:.0f} s; "
                    "`lslocks` names it"
                )
            time.sleep(0.005)
        _held.descriptors = (self._descriptor,)

    def __exit__(self, *_: object) -> None:
        _held.descriptors = ()
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)
