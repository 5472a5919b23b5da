"""Reading another process's metrics."""

import re
from collections.abc import Iterable

from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    def __init__(self, page: bytes, names: Iterable[str]) -> None:
        """Only the lines of these `names`, since the parser is slow. A bad one raises ValueError."""
        lines = re.findall(rf"^kubeletdnat_(?:{'|'.join(names)})[{{ ].*\n", page.decode(), re.MULTILINE)
        families = text_string_to_metric_families("".join(lines))
        self._samples = [each for family in families for each in family.samples if abs(each.value) < 2**53]

    def total(self, name: str, without: str = "") -> int | None:
        """Of its series, less those with the label value `without`. None if it has no series."""
        series = [each for each in self._samples if each.name == f"kubeletdnat_{name}"]
        values = [each.value for each in series if without not in each.labels.values()]
        return int(sum(values)) if series else None

    def by(self, name: str, label: str) -> dict[str, int]:
        series = (each for each in self._samples if each.name == f"kubeletdnat_{name}")
        return {each.labels.get(label, ""): int(each.value) for each in series}
