"""A request to the API server, and its name in the words of RBAC."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import urlencode

_VERBS = {"POST": "create", "PUT": "update"}  # the other methods are their own verbs


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    query: Mapping[str, str | int] = field(default_factory=dict)
    body: object = None  # sent as JSON
    content_type: str = ""  # if it is not plain JSON, or for a PATCH a merge patch
    most_bytes: int = 256 << 20  # of the answer

    @property
    def target(self) -> str:
        return f"{self.path}?{urlencode(self.query)}" if self.query else self.path

    @property
    def action(self) -> str:
        """Such as `watch nodes`, or `create leases.coordination.k8s.io in namespace kube-system`."""
        verb = _VERBS.get(self.method, self.method.lower())
        match self.path.strip("/").split("/"):
            case ["api", _, *parts] if parts:
                group = ""
            case ["apis", name, _, *parts] if parts:
                group = f".{name}"
            case _:
                return f"{verb} {self.path}"
        place = ""
        if parts[0] == "namespaces" and len(parts) > 2:
            place, parts = f" in namespace {parts[1]}", parts[2:]
        if verb == "get" and len(parts) == 1:
            verb = "watch" if self.query.get("watch") else "list"
        return f"{verb} {'/'.join([parts[0] + group, *parts[2:3]])}{place}"
