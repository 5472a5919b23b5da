"""Claims on prefixes, which conflict when they overlap and not only when they are equal."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator

from chains.addresses import Network
from kubeletdnat.plan.claims import Rank

# Family, first address and length. Sorted, a prefix is followed by all that lie inside it.
_Key = tuple[int, int, int]
_BITS = {4: 32, 6: 128}


def _key(prefix: Network) -> _Key:
    return prefix.version, int(prefix.network_address), prefix.prefixlen


class PrefixClaims:
    """By rank, each claim is granted unless it overlaps one that was. A refused one blocks nobody."""

    def __init__(self) -> None:
        self._claims: list[tuple[_Key, Rank]] = []
        self._counts: Counter[_Key] = Counter()
        self._lengths: Counter[int] = Counter()
        self._prefixes: dict[str, list[tuple[_Key, Rank]]] = {}
        self._blockers: dict[tuple[_Key, str], str] = {}
        self._touched: set[_Key] = set()

    def claim(self, name: str, rank: Rank | None, prefixes: Iterable[Network] = ()) -> None:
        """Replace all of a member's claims. Call `settle` before asking about any."""
        for claim in self._prefixes.pop(name, ()):
            del self._claims[bisect_left(self._claims, claim)]
            self._blockers.pop((claim[0], name), None)
            self._count(claim[0], -1)
        if rank:
            self._prefixes[name] = [(key, rank) for key in dict.fromkeys(map(_key, prefixes))]
            for claim in self._prefixes[name]:
                insort(self._claims, claim)
                self._count(claim[0], 1)

    def settle(self) -> list[str]:
        """Judge again the claims near those that changed. Returns the members whose verdict changed."""
        # Overlapping claims all lie inside the widest of them.
        widest = {
            next((outer for outer in self._around(key) if outer in self._counts), key)
            for key in self._touched
        }
        self._touched.clear()
        return [name for key in widest for name in self._judge_within(key)]

    def blocker(self, name: str, prefix: Network) -> str | None:
        """Who holds an overlapping prefix, if the claim was refused."""
        return self._blockers.get((_key(prefix), name))

    def _count(self, key: _Key, step: int) -> None:
        self._touched.add(key)
        self._counts[key] += step
        self._lengths[key[2]] += step
        if not self._counts[key]:
            del self._counts[key]
        if not self._lengths[key[2]]:
            del self._lengths[key[2]]

    def _around(self, key: _Key) -> Iterator[_Key]:
        """The prefixes that contain this one, widest first, of the lengths that anybody claims."""
        family, first, own_length = key
        for length in sorted(self._lengths):
            if length <= own_length:
                spare = _BITS[family] - length
                yield family, first >> spare << spare, length

    def _judge_within(self, outer: _Key) -> Iterator[str]:
        family, first, length = outer
        start = bisect_left(self._claims, (outer,))
        end = bisect_left(self._claims, ((family, first + (1 << _BITS[family] - length), 0),))
        granted: dict[_Key, str] = {}
        encloses_granted: dict[_Key, str] = {}
        for key, rank in sorted(self._claims[start:end], key=lambda claim: (claim[1], claim[0])):
            around = list(self._around(key))
            blocker = next(
                (granted[wider] for wider in around if wider in granted), encloses_granted.get(key)
            )
            if blocker is None:
                granted[key] = rank.name
                for wider in around:
                    encloses_granted.setdefault(wider, rank.name)
            if self._blockers.pop((key, rank.name), None) != blocker:
                yield rank.name
            if blocker is not None:
                self._blockers[key, rank.name] = blocker
