"""For a command that has no later round, and no threads beside it."""

import math
import time

from kubeletdnat.sync.outcomes import Outcome, Step
from kubeletdnat.sync.round import Round
from kubeletdnat.sync.status import Status

# Each verdict on a gateway is one, and a link that flaps would give them for ever.
_MOST_CHOICES = 40


def run_to_the_end(sync: Round) -> Status:
    """Each step once, then the work that is unfinished, and all that follows from checks of the gateways.

    No step that fails is tried again.
    """
    outcomes, tunnel = _run(sync), sync.tunnel
    for _ in range(_MOST_CHOICES):
        if sync.status.failures or not (sync.hear_tunnel() or (tunnel.settle() and sync.hear_tunnel())):
            break
        outcomes |= {step: outcome for step, outcome in _run(sync).items() if outcome.wrote or outcome.error}
    tunnel.abandon_streams()
    return sync.status._replace(outcomes=outcomes)


def _run(sync: Round) -> dict[Step, Outcome]:
    outcomes = dict(sync.run(math.inf).outcomes)
    for step, outcome in outcomes.items():
        while outcome.resume_at < math.inf:
            time.sleep(max(0.0, outcome.resume_at - time.monotonic()))
            outcome = sync.run(math.inf, only=step).outcomes[step]
    return outcomes
