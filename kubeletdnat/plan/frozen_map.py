"""A map that never changes. An update makes a new one, which shares all that is not updated."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

from immutables import Map

K = TypeVar("K")
V = TypeVar("V")


class FrozenMap(Mapping[K, V]):
    """It has no order. Unlike the library's map, it equals a dict, and its keys are a set."""

    def __init__(self, entries: Map[K, V] = Map()) -> None:  # noqa: B008
        self._entries = entries

    def updated(self, changes: Mapping[K, V | None]) -> "FrozenMap[K, V]":
        """None removes a key."""
        if not changes:
            return self
        entries = self._entries.mutate()
        for key, value in changes.items():
            if value is None:
                entries.pop(key, None)
            else:
                entries[key] = value
        return FrozenMap(entries.finish())

    def __getitem__(self, key: K) -> V:
        return self._entries[key]

    def __iter__(self) -> Iterator[K]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return repr(dict(self))
