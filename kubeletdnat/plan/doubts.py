"""Access addresses that have changed hands, while a gateway may not have heard.

A replica asks `ACCESS#SERIAL` in its announcement, and a gateway answers `ACCESS#SERIAL=TARGET` in its own.
The serial number keeps the answer to an earlier question from settling a later one.
"""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from chains.addresses import Address, Destination, parse_address
from chains.ruleset import Change, Translations
from kubeletdnat.cluster.member import MOST_LISTED, Member

# Access addresses whose former targets we know. The one that was given up longest ago is forgotten.
MOST_REMEMBERED = 16384
_QUESTION = re.compile(r"([0-9a-f.:]{1,45})#[0-9]{1,20}")


class _Doubt(NamedTuple):
    question: str
    confirmed_by: set[str]  # gateways' keys


class Doubts:
    def __init__(self, target_at: Callable[[Address], Address | None]) -> None:
        self.open: dict[Address, _Doubt] = {}
        self._target_at = target_at
        self._former: dict[Address, Address | None] = {}  # None stands for several
        self._serials = itertools.count(1)

    def remember(self, access: Address, target: Address | None) -> None:
        """A gateway may have mapped the one to the other."""
        self._former[access] = target if self._former.pop(access, target) == target else None
        if len(self._former) > MOST_REMEMBERED:
            del self._former[next(iter(self._former))]

    def follow(self, handovers: Iterable[tuple[Address, Change]]) -> bool:
        """Returns whether that concerns any doubt."""
        is_concerned = False
        for access, (before, after) in handovers:
            if before is not None:
                self.remember(access, before)
            if (target := self._target_at(access)) is None:
                is_concerned |= self.open.pop(access, None) is not None
            elif after == target and self._former.get(access, target) != target:
                self.open[access] = _Doubt(f"{access}#{next(self._serials)}", set())
                is_concerned = True
        return is_concerned

    def adopt(self, questions: Iterable[str]) -> None:
        """Those of the sidecar beside us, or before us."""
        for question in questions:
            if (access := _asked_about(question)) and self._target_at(access):
                self.remember(access, None)
                self.open.setdefault(access, _Doubt(question, set()))

    def hear(self, answers: Mapping[str, Collection[str]]) -> None:
        """By key, from every gateway that can answer. A doubt ends when all have, as we may move to any."""
        for access, (question, confirmed_by) in list(self.open.items()):
            wanted = f"{question}={self._target_at(access)}"
            confirmed_by.update(key for key, said in answers.items() if wanted in said)
            confirmed_by.intersection_update(answers)
            if len(confirmed_by) == len(answers):
                del self.open[access]

    def is_open_with(self, key: str, access: Address) -> bool:
        return access in self.open and key not in self.open[access].confirmed_by

    def questions(self, in_use: str | None) -> tuple[str, ...]:
        """Not all may fit, and a dead standby never answers. So those that hold a node back come first."""
        doubts = sorted(
            self.open.values(), key=lambda each: (in_use in each.confirmed_by, len(each.confirmed_by))
        )
        return tuple(each.question for each in doubts[:MOST_LISTED])


def answers(replicas: Iterable[Member], translations: Translations) -> tuple[str, ...]:
    """A gateway's. Replicas take turns, so that one that has died with many questions holds up no other."""
    in_turn = itertools.chain(*itertools.zip_longest(*(each.report.asks for each in replicas), fillvalue=""))
    found = (
        f"{question}={target}"
        for question in dict.fromkeys(in_turn)
        if (access := _asked_about(question)) and (target := translations.get(Destination(access)))
    )
    return tuple(itertools.islice(found, MOST_LISTED))


def _asked_about(question: str) -> Address | None:
    return parse_address(match[1]) if (match := _QUESTION.fullmatch(question)) else None
