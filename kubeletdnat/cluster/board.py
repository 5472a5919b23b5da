"""Boards: where a member posts its Lease while admission refuses or delays the real one.

A webhook is reached by the tunnel, so the tunnel cannot wait for its consent. No webhook is asked about a
ValidatingAdmissionPolicy, and one with no binding does nothing. Each kind of member has one, whose
annotations hold Leases as JSON. That and the names are a stored format.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from kubeletdnat.cluster import watch
from kubeletdnat.cluster.api.failures import UNDECODABLE
from kubeletdnat.cluster.member import KINDS, Gateway, Member, decode_member, leases
from kubeletdnat.errors import ApiError

if TYPE_CHECKING:
    from kubeletdnat.cluster.api.client import Client

NAMES = {Member: "kubeletdnat-replicas", Gateway: "kubeletdnat-gateways"}
POLICIES = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies"
_PREFIX = "lease.kubeletdnat.io/"
# The least that the API server accepts. It matches nothing, should somebody bind it.
_NOTHING = {"apiGroups": ["kubeletdnat.io"], "apiVersions": ["v1"], "operations": ["CREATE"]}
_SPEC = {
    "matchConstraints": {"resourceRules": [_NOTHING | {"resources": ["nothing"]}]},
    "validations": [{"expression": "true"}],
}
_NOT_FOUND = 404


class Board(NamedTuple):
    name: str
    members: Mapping[str, Member]


class _Metadata(msgspec.Struct, rename="camel"):
    name: str
    namespace: str = ""
    resource_version: str = ""
    annotations: dict[str, str] | None = None


class _Spec(msgspec.Struct, rename="camel"):
    renew_time: str = ""


class _Object(msgspec.Struct):
    """A policy, or a Lease that is posted on it."""

    metadata: _Metadata
    spec: _Spec = msgspec.field(default_factory=_Spec)


def resource(namespace: str, label: str) -> watch.Resource[Board]:
    decode = partial(decode_board, namespace=namespace, kind=KINDS[label])
    # Without the right to it, or in a cluster that has no such policies, Leases alone serve.
    return watch.Resource(
        "validatingadmissionpolicies", POLICIES, decode, name=NAMES[KINDS[label]], is_optional=True
    )


def decode_board(raw: bytes | msgspec.Raw, namespace: str, kind: type[Member]) -> tuple[str, Board]:
    """Raises ValueError if it is no object at all. An annotation that is no Lease is passed over."""
    try:
        metadata = msgspec.json.decode(raw, type=_Object).metadata
    except UNDECODABLE as error:
        raise ValueError(f"not a policy: {error}") from None
    members = {}
    for key, text in (metadata.annotations or {}).items():
        with contextlib.suppress(ValueError, *UNDECODABLE):
            lease = msgspec.json.decode(text, type=_Object)
            if (key, namespace) == (_PREFIX + lease.metadata.name, lease.metadata.namespace):
                # It cannot say how old it is, or a newcomer could outrank the others.
                members[lease.metadata.name] = msgspec.structs.replace(
                    decode_member(text.encode(), kind)[1],
                    created="",
                    version="",
                    posted=lease.spec.renew_time[:40] or "once",
                )
    return metadata.resource_version, Board(metadata.name, members)


def merge(leased: Mapping[str, Member], posted: Mapping[str, Member]) -> dict[str, Member]:
    """A member takes down what it posted once its Lease is current. But a name is its Lease's holder's."""
    members = {**posted, **leased}
    for name in leased.keys() & posted.keys():
        if (lease := leased[name]).is_nobody or lease.announcement.key == posted[name].announcement.key:
            members[name] = msgspec.structs.replace(
                posted[name], created=lease.created, version=lease.version
            )
    return members


def list_members(
    client: Client, namespace: str, label: str, timeout: float = 0, patience: float = watch.PAGE_TIMEOUT
) -> dict[str, Member]:
    """From Leases and the board. `timeout` and `patience` are those of `watch.list_all`."""
    leased = watch.list_all(client, leases(namespace, label), timeout, patience=patience)
    policy = resource(namespace, label)
    try:
        boards = watch.list_all(client, policy, timeout, patience=patience)
    except ApiError as error:
        if not policy.does_without(error):
            raise
        return leased
    return merge(leased, {name: it for board in boards.values() for name, it in board.members.items()})


def post(client: Client, label: str, name: str, lease: object, instead_of: Iterable[str] = ()) -> None:
    """Makes the board if it has been deleted."""
    notes = {**dict.fromkeys(instead_of), name: msgspec.json.encode(lease).decode()}
    try:
        _annotate(client, label, notes)
    except ApiError as error:
        if error.status != _NOT_FOUND:
            raise
        _make(client, label)
        _annotate(client, label, notes)


def rehearse(client: Client, label: str) -> None:
    """Raises ApiError if `post` would. Nothing is stored."""
    try:
        _annotate(client, label, {}, dryRun="All")
    except ApiError as error:
        if error.status != _NOT_FOUND:
            raise
        _make(client, label, dryRun="All")


def take_down(client: Client, label: str, name: str) -> None:
    try:
        _annotate(client, label, {name: None})
    except ApiError as error:
        if error.status != _NOT_FOUND:
            raise


def _annotate(client: Client, label: str, notes: Mapping[str, str | None], **query: str) -> None:
    body = {"metadata": {"annotations": {_PREFIX + name: text for name, text in notes.items()}}}
    path = f"{POLICIES}/{NAMES[KINDS[label]]}"
    client.call("PATCH", path, query=query, body=body, content_type="application/merge-patch+json")


def _make(client: Client, label: str, **query: str) -> None:
    # By an apply, since RBAC can narrow no other way of creating to one name.
    head = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingAdmissionPolicy"}
    client.call(
        "PATCH",
        f"{POLICIES}/{NAMES[KINDS[label]]}",
        query={**query, "fieldManager": "kubeletdnat", "force": "true"},
        body={**head, "metadata": {"name": NAMES[KINDS[label]]}, "spec": _SPEC},
        content_type="application/apply-patch+yaml",
    )
