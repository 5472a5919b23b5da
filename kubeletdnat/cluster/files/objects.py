"""Find the Nodes among Kubernetes objects, and refuse what is not a whole list of them."""

import re
from contextlib import suppress
from datetime import UTC, datetime

import msgspec
from msgspec import UNSET, Raw, UnsetType

from kubeletdnat.cluster.decode import decode_node
from kubeletdnat.cluster.files import limits
from kubeletdnat.cluster.node import Node
from kubeletdnat.config.selector import Selector
from kubeletdnat.errors import InputError

_LISTS = ("NodeList", "List")
_OUR_KINDS = ("Node", *_LISTS)
_WHOLE_NUMBER = re.compile(r"(0|[-+]?[1-9][0-9]{0,17})(?:\.0*)?")  # not 010, which is octal to some readers
# Only text of these shapes is ever quoted in a message.
_KIND = re.compile(r"[A-Z][A-Za-z0-9]{0,62}")
_NODE_NAME = re.compile(r"[a-z0-9][-a-z0-9.]{0,252}")


class _Metadata(msgspec.Struct):
    namespace: str | None = None
    labels: Raw = Raw(b"null")
    next_page: str | None = msgspec.field(default=None, name="continue")


class _Object(msgspec.Struct, rename="camel"):
    api_version: str | None = None
    kind: str | None = None
    metadata: _Metadata | None = None
    status: Raw = Raw(b"null")
    items: list[Raw] | UnsetType | None = UNSET


class Finder:
    def __init__(self, selector: Selector | None) -> None:
        self._selector = selector
        self._kinds: set[str] = set()
        self._found: dict[str, tuple[Node, bool]] = {}  # and whether it is selected

    def nodes_in(self, documents: list[Raw]) -> list[Node]:
        self._visit_each(documents, "document {}: " if len(documents) > 1 else "", "", 0)
        if not self._found and (others := sorted(self._kinds.difference(_LISTS))):
            raise InputError(f"has no Nodes, only {', '.join(others[:5])}")
        # Not even `[]` will do: `jq --slurp` makes that of a failed command's output.
        if not self._kinds:
            raise InputError("is empty; a cluster with no nodes is a List with `items: []`")
        return [node for node, is_selected in self._found.values() if is_selected]

    def _visit_each(self, values: list[Raw], place: str, implied_kind: str, depth: int) -> None:
        if depth > limits.MAX_DEPTH:
            raise RecursionError
        for number, raw in enumerate(values, 1):
            try:
                self._visit(raw, implied_kind, depth)
            except msgspec.DecodeError as error:  # it names types and fields, never a value
                raise InputError(f"{place.format(number)}is not a Kubernetes object: {error}") from None
            except InputError as error:
                raise InputError(f"{place.format(number)}{error}") from None

    def _visit(self, raw: Raw, implied_kind: str, depth: int) -> None:
        found = msgspec.json.decode(raw, type=_Object | list[Raw])
        if isinstance(found, list):
            self._visit_each(found, "item {}: ", "", depth + 1)
            return
        if not found.items and depth + limits.depth_of(bytes(raw)) > limits.MAX_DEPTH:
            raise InputError(limits.TOO_DEEP)
        kind, metadata = _kind(found, implied_kind), found.metadata or _Metadata()
        self._kinds.add(kind)
        if kind == "Status":
            raise InputError("is a Status: the API server answered with an error, not with Nodes")
        if kind == "Node":
            self._add(_node(raw), self._selector is None or self._selector.matches(_labels(metadata)))
        elif kind in _LISTS:
            if found.items is UNSET:
                raise InputError(f"the {kind} has no `items`, so it looks cut short")
            if metadata.next_page:
                raise InputError("is only one page of a list: it has metadata.continue")
            self._visit_each(found.items or [], "item {}: ", kind.removesuffix("List"), depth + 2)

    def _add(self, node: Node, is_selected: bool) -> None:
        if self._found.setdefault(node.name, (node, is_selected)) != (node, is_selected):
            name = f" {node.name}" if _NODE_NAME.fullmatch(node.name) else ""
            raise InputError(f"the Node{name} is here twice, and the two differ")


def _kind(found: _Object, implied: str) -> str:
    kind = found.kind or implied
    if not kind:
        if found.items:
            return "List"
        if found.items is not UNSET:
            raise InputError("has no `kind` and no items, so it may be a list of anything")
        if not _looks_like_node(found):
            raise InputError("has no `kind`, and does not look like a Node")
        return "Node"
    in_another_group = re.fullmatch(r"[-a-z0-9.]+/v[a-z0-9]+", found.api_version or "")
    if kind in _OUR_KINDS:  # Longhorn and OpenShift each have a Node of their own
        return f"{kind} of another API group" if in_another_group else kind
    if any(ours.startswith(kind) for ours in _OUR_KINDS):
        raise InputError("the `kind` is half there, so it looks cut short")
    # Passing over a misspelt Node would drop its rules without a word.
    is_misspelt = kind.lower() in map(str.lower, _OUR_KINDS) or _looks_like_node(found)
    if not _KIND.fullmatch(kind) or (is_misspelt and not in_another_group):
        raise InputError("the `kind` is misspelt; expected Node, NodeList or List")
    return kind


def _looks_like_node(found: _Object) -> bool:
    """Items taken out of an API list have no kind, whether they are Nodes or Pods."""
    if not found.metadata or found.metadata.namespace:
        return False
    with suppress(msgspec.DecodeError):
        status = msgspec.json.decode(found.status, type=dict[str, Raw])
        return bool(status.keys() & {"addresses", "daemonEndpoints", "nodeInfo"})
    return False


def _labels(metadata: _Metadata) -> dict[str, str]:
    try:
        labels = msgspec.json.decode(metadata.labels, type=dict[str, str | None] | None)
    except msgspec.DecodeError:
        raise InputError("the Node's labels are not all text, so no selector can be applied") from None
    return {key: value or "" for key, value in (labels or {}).items()}


def _node(raw: Raw) -> Node:
    _, node = decode_node(raw)
    if not node.name:
        raise InputError("the Node has no metadata.name")
    if node.defect or not node.ready:
        with suppress(msgspec.DecodeError):
            _, node = decode_node(_as_the_api_spells(raw))
    try:
        return msgspec.structs.replace(node, created=_api_time(node.created)) if node.created else node
    except (ValueError, OverflowError):
        return Node(node.name, defect="Expected an RFC 3339 time - at `$.metadata.creationTimestamp`")


def _as_the_api_spells(raw: Raw) -> bytes:
    """Other tools write a port as text or as a float, and the status "True" as a boolean."""
    node = msgspec.json.decode(raw)
    match node:
        case {"status": {"daemonEndpoints": {"kubeletEndpoint": {"Port": port} as endpoint}}}:
            if number := _WHOLE_NUMBER.fullmatch(str(port)):
                endpoint["Port"] = int(number[1])
    match node:
        case {"status": {"conditions": list(conditions)}}:
            for condition in conditions:
                match condition:
                    case {"status": bool() | "true" | "TRUE" as status}:
                        condition["status"] = str(status).capitalize()
    return msgspec.json.encode(node)


def _api_time(text: str) -> str:
    """Ages are compared as text, so every time must be spelled the same way."""
    time = datetime.fromisoformat(text.upper())
    if time.tzinfo:  # YAML says that a time with no zone is in UTC
        time = time.astimezone(UTC).replace(tzinfo=None)
    return time.isoformat(timespec="seconds") + "Z"
