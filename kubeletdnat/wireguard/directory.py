"""One kind of member, as its Leases and its board announce it."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

from kubeletdnat.cluster import board
from kubeletdnat.cluster.api.client import Client
from kubeletdnat.cluster.board import Board
from kubeletdnat.cluster.member import Member, leases
from kubeletdnat.cluster.watch import NewWatch, Watch
from kubeletdnat.errors import ApiError


class Directory:
    """Thread-safe. It delivers what changes, and begins once both sources have been listed."""

    def __init__(
        self,
        client: Client,
        namespace: str,
        label: str,
        new_watch: NewWatch,
        deliver: Callable[[dict[str, Member | None]], None],
    ) -> None:
        self.members: Mapping[str, Member] = {}
        self.is_listed = False
        self._client, self._namespace, self._label, self._deliver = client, namespace, label, deliver
        self._leased: dict[str, Member] | None = None
        self._posted: Mapping[str, Member] | None = None
        self._lock = threading.Lock()
        self.watches: dict[str, Watch[Any]] = {
            label: new_watch(label, leases(namespace, label), self._hear_leases),
            f"{label}-board": new_watch(f"{label}-board", board.resource(namespace, label), self._hear_board),
        }

    def list_afresh(self) -> Mapping[str, Member] | None:
        """What it shows, and the watches have missed, reaches the plan by lists of their own."""
        try:
            present = board.list_members(self._client, self._namespace, self._label)
        except ApiError:
            return None
        for watch in self.watches.values() if present != self.members else ():
            watch.doubt()
        return present

    def _hear_leases(self, changes: Mapping[str, Member | None]) -> None:
        with self._lock:
            every = {**(self._leased or {}), **changes}
            self._leased = {name: member for name, member in every.items() if member}
            self._merge()

    def _hear_board(self, changes: Mapping[str, Board | None]) -> None:
        with self._lock:
            self._posted = self._posted or {}
            for found in changes.values():
                self._posted = found.members if found else {}
            self._merge()

    def _merge(self) -> None:
        if self._leased is not None and self._posted is not None:
            before, self.members = self.members, board.merge(self._leased, self._posted)
            names = before.keys() | self.members.keys()
            self._deliver(
                {name: self.members.get(name) for name in names if before.get(name) != self.members.get(name)}
            )
            self.is_listed = True
