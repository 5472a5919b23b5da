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
from kubeletdnat.cluster.api.failures import Json, NotFoundError, decode_or
from kubeletdnat.cluster.api.objects import Object
from kubeletdnat.cluster.member import KINDS, Gateway, Lease, Member, decode_member, leases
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


class Board(NamedTuple):
    name: str
    members: Mapping[str, Member]


def resource(namespace: str, label: str) -> watch.Resource[Board]:
    decode = partial(decode_board, namespace=namespace, kind=KINDS[label])
    # Without the right to it, or in a cluster that has no such policies, Leases alone serve.
    return watch.Resource(
        "validatingadmissionpolicies", POLICIES, decode, name=NAMES[KINDS[label]], is_optional=True
    )


def decode_board(raw: Json, namespace: str, kind: type[Member]) -> tuple[str, Board]:
    """An annotation that is no Lease is passed over."""
    metadata, members = decode_or(Object(), raw).metadata, {}
    for key, text in metadata.annotations.items():
        lease = decode_or(Lease(), text)
        if (key, namespace) == (_PREFIX + lease.metadata.name, lease.metadata.namespace):
            _, member = decode_member(text, kind)
            posted = lease.spec.renew_time[:40] if lease.spec and lease.spec.renew_time else "once"
            # It cannot say how old it is, or a newcomer could outrank the others.
            members[member.name] = msgspec.structs.replace(member, created="", version="", posted=posted)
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
    except NotFoundError:
        _make(client, label)
        _annotate(client, label, notes)


def rehearse(client: Client, label: str) -> None:
    """Raises ApiError if `post` would. Nothing is stored."""
    try:
        _annotate(client, label, {}, dryRun="All")
    except NotFoundError:
        _make(client, label, dryRun="All")


def take_down(client: Client, label: str, name: str) -> None:
    with contextlib.suppress(NotFoundError):
        _annotate(client, label, {name: None})


def _annotate(client: Client, label: str, notes: Mapping[str, str | None], **query: str) -> None:
    body = {"metadata": {"annotations": {_PREFIX + name: text for name, text in notes.items()}}}
    client.call("PATCH", f"{POLICIES}/{NAMES[KINDS[label]]}", query=query, body=body)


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
