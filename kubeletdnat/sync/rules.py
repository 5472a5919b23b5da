"""The steps that keep netfilter right: our rules, and none of ours in another backend."""

import contextlib
import logging
import time
from itertools import islice

from chains import choice
from chains.addresses import Address
from chains.errors import TooLargeError
from chains.ruleset import Changes, Difference, Frame, OutboundFrame, Purpose, merge
from kubeletdnat.plan.desired import Delta, Desired
from kubeletdnat.sync.outcomes import EXAMPLES, Outcome, Result, Scope

log = logging.getLogger(__name__)


class Rules:
    def __init__(self, chosen: choice.Choice) -> None:
        self._backend, self._others = chosen.backend, chosen.others
        self._unwritten: Changes = {}
        self._unwritten_nodes: dict[Address, bool] = {}
        self._is_reframed = self._has_swept = False

    def note(self, delta: Delta) -> None:
        if self._unwritten:
            merge(self._unwritten, delta.translations)
        else:  # the usual case, and a copy hashes no address again
            self._unwritten = delta.translations.copy()
        for address, has_come in delta.node_addresses.items():
            if self._unwritten_nodes.pop(address, None) is None:  # otherwise it is undone
                self._unwritten_nodes[address] = has_come

    def reframe(self, frame: Frame) -> None:
        self._backend.reframe(frame)
        self._is_reframed = True

    def write_frame(self, desired: Desired) -> Outcome:
        """Without knowing the Nodes, so the translations stay as they are.

        Remote networks need none. And those of an earlier run may capture what the API server needs.
        """
        frame = desired.frame
        if not isinstance(frame, OutboundFrame) or not (frame.remapped or self._backend.holds_rules()):
            return Outcome()
        found = self._backend.compare({})
        if not (found.surplus or (frame.remapped and found.missing)):
            return Outcome()
        self._backend.replace({key: to for key, (to, _) in found.translations.items() if to and key.port})
        return Outcome(Result.RESTORED, {"backend": self._backend.name, "changed": 0})

    def check_drift(self, *_: object) -> Outcome:
        return Outcome(Result.TOUCHED if self._backend.touched() else Result.UNCHANGED)

    def write(self, desired: Desired, scope: Scope) -> Outcome:
        if scope == Scope.CHANGES:
            with contextlib.suppress(TooLargeError):  # `replace` loads in stages
                self._backend.update(self._unwritten, self._unwritten_nodes)
                return self._outcome(Result.WROTE, Difference(self._unwritten), desired)
        difference = self._backend.replace(desired.translations, desired.node_addresses)
        # A change of lane replaces the prefix rules, and no packet has gone astray.
        lost = [
            rule for rule in difference.missing if not (self._is_reframed and rule.purpose == Purpose.PREFIX)
        ]
        result = (
            Result.RESTORED if lost or len(difference.missing) > len(difference.surplus) else Result.REPLACED
        )
        return self._outcome(result, difference, desired)._replace(compared=True)

    def remove_leftovers(self, *_: object) -> Outcome:
        cleaned, unread = choice.remove_from(self._others)
        if not self._has_swept:
            log_unread(unread)
        self._has_swept = True
        return Outcome(Result.WROTE, {"removed_from": cleaned}, is_repair=True) if cleaned else Outcome()

    def _outcome(self, result: Result, written: Difference, desired: Desired) -> Outcome:
        now, planned = time.monotonic(), self._unwritten
        was_reframed, self._is_reframed = self._is_reframed, False
        self._unwritten, self._unwritten_nodes = {}, {}
        if not written:
            return Outcome()
        changes = written.translations
        details = {
            "backend": self._backend.name,
            "rules": desired.rules,
            "changed": len(changes),
            "examples": [
                f"{key} -> {after or 'none'}" for key, (_, after) in islice(changes.items(), EXAMPLES)
            ],
            "missing": list(map(str, written.missing[:EXAMPLES])),
            "surplus": list(map(str, written.surplus[:EXAMPLES])),
        }
        is_repair = bool(written.missing or written.surplus or not planned or changes.keys() - planned.keys())
        return Outcome(result, details, is_repair and not was_reframed, committed_at=now)


def log_unread(reasons: list[str]) -> None:
    for reason in reasons:
        log.warning("cannot look for rules of ours in another backend", extra={"fields": {"error": reason}})
