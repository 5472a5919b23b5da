"""Bounded waits that say what they were waiting for."""

import inspect
import time
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_ANYTHING_TRUE: Any = object()


def eventually(probe: Callable[[], T], timeout: float = 10, *, equals: Any = _ANYTHING_TRUE) -> T:
    """Calls `probe` until it gives a true value, or the value `equals`, and returns that value."""
    __tracebackhide__ = True
    start, pause = time.monotonic(), 0.005
    while True:
        elapsed = time.monotonic() - start
        value = probe()
        if value if equals is _ANYTHING_TRUE else value == equals:
            return value
        if elapsed > timeout:
            wanted = "" if equals is _ANYTHING_TRUE else f", not {equals!r}"
            raise AssertionError(f"after {timeout} s, `{_describe(probe)}` still gives {value!r}{wanted}")
        # A probe can cost more than what it waits for, so a slow one, or a long wait, asks seldom.
        time.sleep(max(pause, min(time.monotonic() - start - elapsed, 0.5)))
        pause = min(pause * 1.5, max(0.1, elapsed / 10), 0.5)


def consistently(probe: Callable[[], object], duration: float = 1) -> None:
    """Fails as soon as `probe` gives a false value within `duration` seconds."""
    __tracebackhide__ = True
    start = time.monotonic()
    while True:
        elapsed = time.monotonic() - start
        if not (value := probe()):
            raise AssertionError(f"after {elapsed:.2f} s, `{_describe(probe)}` gave {value!r}")
        if elapsed > duration:
            return
        time.sleep(0.05)


def _describe(probe: Callable[[], object]) -> str:
    try:
        return " ".join(inspect.getsource(probe).split())
    except (OSError, TypeError):
        return repr(probe)
