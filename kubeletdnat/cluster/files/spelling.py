"""Decode a Node that other tools have rewritten, and whose values the API would spell differently."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec

from kubeletdnat.cluster.decode import decode_node
from kubeletdnat.cluster.node import Node

_WHOLE_NUMBER = re.compile(r"(0|[-+]?[1-9][0-9]{0,17})(?:\.0*)?")  # not 010, which is octal to some readers


def decode_rewritten(raw: msgspec.Raw) -> Node:
    """Raises ValueError if the Node has no name."""
    _, node = decode_node(raw)
    if node.defect:
        with suppress(msgspec.DecodeError):
            _, node = decode_node(_with_api_types(raw))
    try:
        return msgspec.structs.replace(node, created=_api_time(node.created)) if node.created else node
    except (ValueError, OverflowError):
        return Node(node.name, defect="Expected an RFC 3339 time - at `$.metadata.creationTimestamp`")


def _with_api_types(raw: msgspec.Raw) -> bytes:
    node = msgspec.json.decode(raw)
    endpoint = _get(node, "status", "daemonEndpoints", "kubeletEndpoint")
    if number := _WHOLE_NUMBER.fullmatch(str(_get(endpoint, "Port"))):
        endpoint["Port"] = int(number[1])
    conditions = _get(node, "status", "conditions")
    for condition in conditions if isinstance(conditions, list) else ():
        if isinstance(_get(condition, "status"), bool):
            condition["status"] = str(condition["status"])
    return msgspec.json.encode(node)


def _get(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _api_time(text: str) -> str:
    """Ages are compared as text, so every time must be spelled the same way."""
    time = datetime.fromisoformat(text.upper())
    if time.tzinfo:  # YAML says that a time with no zone is in UTC
        time = time.astimezone(UTC).replace(tzinfo=None)
    return time.isoformat(timespec="seconds") + "Z"
