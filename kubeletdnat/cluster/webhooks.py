"""Admission webhooks, and which writes each of them judges."""

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

import msgspec


class Match(IntEnum):
    """Of several conditions, `min` is "and" and `max` is "or"."""

    NO = 0
    POSSIBLE = 1
    CERTAIN = 2


class Labels(NamedTuple):
    known: Mapping[str, str] = {}
    is_complete: bool = True


class Write(NamedTuple):
    """Of an object in a namespace, by version v1 of its group."""

    operation: str
    group: str
    resource: str  # perhaps with a subresource, as in pods/binding
    namespace: Labels
    labels: Labels = Labels()


class _Requirement(msgspec.Struct):
    key: str
    operator: str
    values: list[str] = []

    def match(self, labels: Labels) -> Match:
        if self.key not in labels.known and not labels.is_complete:
            return Match.POSSIBLE
        value = labels.known.get(self.key)
        holds = {
            "In": value in self.values,
            "NotIn": value not in self.values,
            "Exists": value is not None,
            "DoesNotExist": value is None,
        }
        return Match.CERTAIN if holds.get(self.operator) else Match.NO


class _Selector(msgspec.Struct, rename="camel"):
    match_labels: dict[str, str] = {}
    match_expressions: list[_Requirement] = []

    def match(self, labels: Labels) -> Match:
        equalities = [_Requirement(key, "In", [value]) for key, value in self.match_labels.items()]
        return min(
            (each.match(labels) for each in equalities + self.match_expressions), default=Match.CERTAIN
        )


class _Rule(msgspec.Struct, rename="camel"):
    operations: list[str] = []
    api_groups: list[str] = []
    api_versions: list[str] = []
    resources: list[str] = []
    scope: str = "*"

    def covers(self, write: Write) -> bool:
        resource, _, subresource = write.resource.partition("/")
        listed = (each.partition("/") for each in self.resources)
        return (
            self.scope != "Cluster"
            and any(each in ("*", write.operation) for each in self.operations)
            and any(each in ("*", write.group) for each in self.api_groups)
            and any(each in ("*", "v1") for each in self.api_versions)
            and any(main in ("*", resource) and sub in ("*", subresource) for main, _, sub in listed)
        )


class ServiceReference(msgspec.Struct):
    namespace: str = ""
    name: str = ""
    port: int = 443


class ClientConfig(msgspec.Struct):
    service: ServiceReference | None = None
    url: str = ""  # can hold a secret


class Webhook(msgspec.Struct, rename="camel"):
    name: str = ""
    client_config: ClientConfig = msgspec.field(default_factory=ClientConfig)
    failure_policy: str = "Fail"
    rules: list[_Rule] = []
    namespace_selector: _Selector = msgspec.field(default_factory=_Selector)
    object_selector: _Selector = msgspec.field(default_factory=_Selector)
    match_conditions: list[object] = []  # in CEL, which we do not evaluate

    def judges(self, write: Write) -> Match:
        if not any(rule.covers(write) for rule in self.rules):
            return Match.NO
        return min(
            self.namespace_selector.match(write.namespace),
            self.object_selector.match(write.labels),
            Match.POSSIBLE if self.match_conditions else Match.CERTAIN,
        )
