"""From YAML text to JSON documents.

We build values from libyaml's events because a stock loader has no limits, takes seven times the memory,
and guesses types: to it `1e3` and `2001:0:0:0:0:0:0:1` may be anything. Here a scalar is text or null.
"""

from collections.abc import Iterator
from typing import Any

import msgspec
import yaml

from kubeletdnat.cluster.files import limits
from kubeletdnat.cluster.files.cuts import sign_of_cut
from kubeletdnat.errors import InputError

_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_BULKY = frozenset({"images", "managedFields"})  # most of a Node's bytes


def convert(text: bytes) -> list[msgspec.Raw]:
    try:
        return list(_Builder(text).documents())
    except yaml.MarkedYAMLError as error:  # libyaml's problems are fixed phrases, which quote nothing
        if "nesting depth" in str(error.problem):  # looking ahead, libyaml met its own limit first
            raise RecursionError from None
        raise _refusal(error.problem_mark, f"bad YAML: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        line = text.count(b"\n", 0, error.position) + 1
        raise InputError(f"line {line}: has a character that YAML forbids") from None
    except UnicodeDecodeError:
        raise InputError("bad YAML: a tag is not UTF-8") from None


class _Builder:
    def __init__(self, text: bytes) -> None:
        self._next_event: Any = yaml.CBaseLoader(text).get_event
        self._anchors: dict[str, Any] = {}
        growth = max(limits.MAX_ALIAS_GROWTH * len(text), limits.MIN_ALIAS_BYTES)
        self._alias_bytes_left = min(growth, limits.MAX_BYTES - len(text))
        self._ends_in_mid_line = not text.endswith(b"\n")
        # The last value read, and the mappings around it that no bracket closes, innermost first.
        self._last: Any = None
        self._unclosed: list[dict[str, Any]] = []

    def documents(self) -> Iterator[msgspec.Raw]:
        self._next_event()  # the stream's start
        event = self._next_event()
        while type(event) is yaml.DocumentStartEvent:
            self._anchors.clear()
            value = self._value(root := self._next_event(), holds_objects=True)
            end, event = self._next_event(), self._next_event()
            may_be_cut = type(event) is yaml.StreamEndEvent and not end.explicit
            if may_be_cut and (
                sign := sign_of_cut(self._unclosed[::-1], self._ends_in_mid_line, _is_blank(self._last))
            ):
                advice = "if it is whole, end it with a line `...`"
                raise _refusal(self._last.end_mark, f"looks cut short: {sign} ({advice})")
            if not _is_blank(root):
                yield _to_json(value)

    def _value(self, event: Any, holds_objects: bool = False) -> Any:
        value: Any
        if type(event) is yaml.MappingStartEvent:
            value = self._mapping(event)
        elif type(event) is yaml.SequenceStartEvent:
            values = map(self._value, self._events_in(event))
            # As JSON, a finished object takes a fraction of the memory.
            value = list(map(_to_json, values) if holds_objects else values)
        else:
            self._last, self._unclosed = event, []
            if type(event) is yaml.AliasEvent:
                return self._alias(event)
            is_null = event.value in _NULLS and (event.implicit[0] or event.tag == "tag:yaml.org,2002:null")
            value = None if is_null else event.value
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _events_in(self, start: Any) -> Iterator[Any]:
        while not isinstance(event := self._next_event(), yaml.CollectionEndEvent):
            yield event
        if start.flow_style:
            self._last, self._unclosed = event, []

    def _alias(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            raise _refusal(event.start_mark, "bad YAML: an alias has no complete anchor before it")
        self._alias_bytes_left -= len(_to_json(self._anchors[event.anchor]))
        if self._alias_bytes_left < 0:
            raise _refusal(event.start_mark, limits.TOO_MANY_ALIASES)
        return self._anchors[event.anchor]

    def _mapping(self, start: Any) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for event in self._events_in(start):
            key = self._value(event) or ""
            if type(key) is not str:
                raise _refusal(event.start_mark, "bad YAML: a key is not text")
            if key in mapping:
                hint = "" if event.start_mark.column else "; put a line `---` between joined files"
                raise _refusal(event.start_mark, f"bad YAML: a key is repeated{hint}")
            value = self._value(self._next_event(), holds_objects=key == "items")
            mapping[key] = None if key in _BULKY and type(value) is list else value
        if "<<" in mapping:
            sources = merged if type(merged := mapping.pop("<<")) is list else [merged]
            if any(type(source) is not dict for source in sources):
                raise _refusal(start.start_mark, "bad YAML: `<<` merges something that is not a mapping")
            mapping = {key: value for each in (*reversed(sources), mapping) for key, value in each.items()}
        if not start.flow_style:
            self._unclosed.append(mapping)
        return mapping


def _is_blank(event: Any) -> bool:
    return type(event) is yaml.ScalarEvent and not event.value and not event.style


def _to_json(value: Any) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))


def _refusal(mark: Any, cause: str) -> InputError:
    return InputError(f"line {mark.line + 1}, column {mark.column + 1}: {cause}")
