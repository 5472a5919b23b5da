"""For a command that has no later round, and no threads beside it."""

import math
import time
from contextlib import closing

from kubeletdnat.plan.observations import Observations
from kubeletdnat.sync.outcomes import Step
from kubeletdnat.sync.round import Round
from kubeletdnat.sync.status import Status
from kubeletdnat.wireguard.checks import Checker


def run_to_the_end(sync: Round) -> Status:
    """Each step once, and then the work that is unfinished. No step that fails is tried again."""
    if gateways := sync.desired.gateways.known:
        with closing(Checker(sync.desired.frame.interface)) as checker:
            checker.follow(gateways)
            sync.observe(Observations().set(checker.run_once()))
    outcomes = dict(sync.run(math.inf).outcomes)
    for step, outcome in outcomes.items():
        while outcome.resume_at < math.inf:
            time.sleep(max(0.0, outcome.resume_at - time.monotonic()))
            outcome = sync.run(math.inf, only=step).outcomes[step]
    if news := sync.news():
        sync.observe(news)
        outcomes |= sync.run(math.inf, only=Step.RULES).outcomes
    return sync.status._replace(outcomes=outcomes)
