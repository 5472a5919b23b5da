"""When a new replica or gateway may turn ready, and so let a rollout remove an older one. No I/O.

It waits while others have a tunnel that it lacks. A Lease does not show that: its pod may have died just now,
and the gateways may need our API server to be ready before they can hear of us. So we ask, by announcing
that we wait, and whoever has a tunnel answers by renewing.
"""

from collections.abc import Collection, Set

from kubeletdnat.cluster.member import Gateway, Member

# Questions in a row with no answer, a second apart. Once somebody has answered, a hiccup must not count.
_MOST_UNANSWERED, _MOST_UNANSWERED_LATER = 3, 10
_FIRST_PAUSE, _GROWTH, _LONGEST_PAUSE = 1.0, 1.2, 5.0


class Readiness:
    def __init__(self, own_key: str, *, is_gateway: bool) -> None:
        self.is_ready = False  # for good
        self.pause = _FIRST_PAUSE  # until the next question
        self._key, self._is_gateway = own_key, is_gateway
        self._answers: dict[str, Member] = {}
        self._unanswered, self._most_unanswered = -1, _MOST_UNANSWERED

    @property
    def is_outdone(self) -> bool:
        return self.pause > _FIRST_PAUSE

    def hear(self, renewed: Member) -> None:
        if not self.is_ready and self._unanswered >= 0:
            self._answers[renewed.name] = renewed

    def review(self, members: Collection[Member], hears: Set[str], *, has_peers: bool) -> None:
        """With all who are announced, and the keys that answer us. It spares the questions where it can."""
        others = [each for each in members if each.announcement.key != self._key]
        has_rivals = any(isinstance(each, Gateway) == self._is_gateway for each in others)
        replicas = {each.announcement.key for each in others if not isinstance(each, Gateway)}
        has_all = replicas <= hears if self._is_gateway else bool(hears)
        self.is_ready |= has_all or not (has_rivals and has_peers)

    def asked(self, members: Collection[Member], hears: Set[str]) -> None:
        """Each time that the API server has taken our question."""
        answers, self._answers = self._answers.values(), {}
        if self._served(answers) - hears:
            self._unanswered, self._most_unanswered = 0, _MOST_UNANSWERED_LATER
            self.pause = min(self.pause * _GROWTH, _LONGEST_PAUSE)
        elif self._is_gateway and not hears and self._is_another_in_use(members):
            self._unanswered, self.pause = 0, min(self.pause * _GROWTH, _LONGEST_PAUSE)
        else:
            self._unanswered, self.pause = self._unanswered + 1, _FIRST_PAUSE
            self.is_ready |= self._unanswered >= self._most_unanswered

    def _served(self, answers: Collection[Member]) -> set[str]:
        """The replicas that have a tunnel without us."""
        served = set[str]()
        for member in (each for each in answers if each.announcement.key != self._key):
            if isinstance(member, Gateway):
                served.update(member.report.hears)
            elif set(member.report.hears) - {self._key}:
                served.add(member.announcement.key)
        return served - {self._key}

    def _is_another_in_use(self, members: Collection[Member]) -> bool:
        """By a replica of version 0.1, which answers no question. No traffic waits for a ready gateway."""
        rivals = {each.announcement.key for each in members if isinstance(each, Gateway)} - {self._key}
        return any(each.report.gateway in rivals and not each.settings for each in members)
