"""How long to wait after a failure."""

import random

from kubeletdnat.cluster.api.failures import UnreachableError
from kubeletdnat.errors import ApiError

FIRST = 0.5
LONGEST = 30.0
LONGEST_RETRY_AFTER = 300.0  # a wrong header must not stop us for a day


class Backoff:
    """Pauses are jittered, since the sidecars of many control planes fail at the same moment."""

    def __init__(self) -> None:
        self._ceiling = FIRST

    def reset(self) -> None:
        self._ceiling = FIRST

    def after(self, error: ApiError) -> float:
        if isinstance(error, UnreachableError):
            # The server is starting beside us, and its kubelets are out of reach until we have listed.
            self.reset()
            return random.uniform(0.5, 1.0)
        if error.retry_after >= FIRST:
            return min(error.retry_after, LONGEST_RETRY_AFTER) + random.uniform(0, FIRST)
        pause = random.uniform(self._ceiling / 2, self._ceiling)
        self._ceiling = min(self._ceiling * 2, LONGEST)
        return pause
