"""A replica's or a gateway's own Lease: its name, which is its address, and getting it written."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import math
import socket
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from kubeletdnat.cluster import board, watch
from kubeletdnat.cluster.api.background import in_background
from kubeletdnat.cluster.api.failures import ConflictError, decode_or
from kubeletdnat.cluster.api.objects import Object
from kubeletdnat.cluster.member import (
    ADDRESSES_ANNOTATION,
    INSTALLS_ANNOTATION,
    KINDS,
    LANES_ANNOTATION,
    SETTINGS_ANNOTATION,
    Gateway,
    Member,
    Report,
    decode_member,
    leases,
)
from kubeletdnat.cluster.node import SILENT, Announcement
from kubeletdnat.config import Config
from kubeletdnat.errors import ApiError

if TYPE_CHECKING:
    from kubeletdnat.cluster.api.client import Client

# After this long we post on the board. The write goes on for as long as the API server lets it.
_PATIENCE, _LONGEST_WRITE = 1.0, 35.0
_MOST_OFFSETS_TRIED = 1024
# All that is posted must fit into one object's 256 KiB of annotations.
_MOST_POSTED = 48

log = logging.getLogger(__name__)


class _TakenError(Exception):
    """Another member was quicker to this name."""


class OwnLease:
    """For one thread. A method raises ApiError if neither the Lease nor the board took the write."""

    def __init__(self, config: Config, client: Client, key: str) -> None:
        self._config, self._client, self._key = config, client, key
        self._label = config.own_lease or ""
        self._offset: int | None = None  # into the member networks
        self._is_posted = False
        self._write: Future[None] | None = None
        self._renewed_as: Announcement | None = None

    @property
    def name(self) -> str:
        """Empty until it has been written."""
        return "" if self._offset is None else self._name(self._offset)

    @property
    def _leases(self) -> watch.Resource[Member]:
        return leases(self._config.member_namespace, self._label)

    def renew(
        self, announcement: Announcement, report: Report, members: Collection[Member]
    ) -> ApiError | None:
        """`members` are all that we know of. Returns why the Lease failed, if only the board has us."""
        # A replica's claim to a name comes last, and so stands.
        holders = {each.name: each for each in sorted(members, key=lambda each: type(each) is not Gateway)}
        self._is_posted |= any(each.is_on_board and self._is_ours(each) for each in members)
        for offset in self._offsets(holders):
            try:
                refusal = self._publish(self._lease(offset, announcement, report), members)
            except _TakenError:
                continue
            if offset != self._offset:
                fields = {"addresses": self._addresses(offset), "endpoint": announcement.endpoint}
                log.info("announced ourselves", extra={"fields": fields})
            self._offset = offset
            return refusal
        raise ApiError(f"no address is free in --member-network {self._config.tunnel_networks[0]}")

    def rehearse(self, timeout: float) -> None:
        """Raises ApiError if admission or RBAC would refuse a renewal. Nothing is stored."""
        holders = watch.list_all(self._client, self._leases, 0, patience=timeout)
        offset = next(iter(self._offsets(holders)), 1)
        held = holders.get(self._name(offset))
        lease = self._lease(offset, held.announcement if held else Announcement(self._key), Report())
        with contextlib.suppress(ConflictError):  # with a real write, which has passed
            _require_all_of(self._send(lease, held, timeout, dryRun="All"), lease)

    def withdraw(self) -> None:
        """The Lease goes first. If it cannot, what we posted goes on saying that we have left."""
        for lease in watch.list_all(self._client, self._leases, 0).values():
            if self._is_ours(lease) or (lease.name == self.name and lease.is_nobody):
                self.delete(lease)
        if self._is_posted and self.name:
            board.take_down(self._client, self._label, self.name)
        log.info("withdrew our announcement")

    def delete(self, member: Member) -> None:
        """Anybody's Lease, unless it has been renewed."""
        body = {"preconditions": {"resourceVersion": member.version}}
        self._client.call("DELETE", f"{self._leases.path}/{member.name}", body=body)

    def _publish(self, lease: dict[str, Any], members: Collection[Member]) -> ApiError | None:
        # One write at a time. While an earlier one drags on, only the board can be current.
        if (write := self._write) and not write.done():
            self._post(lease, members, write)
            return _failure_of(write, 0) or ApiError("our Lease is written too slowly to be current")
        write = self._write = in_background(partial(self._put, lease, keeps_name=self._is_posted))
        if self._is_posted:  # the others go by the board, so that does not wait for the Lease
            self._post(lease, members, write)
            refusal = _failure_of(write, _PATIENCE)
        elif refusal := _failure_of(write, _PATIENCE):
            self._post(lease, members, write)
            refusal = _failure_of(write, 0)  # a slow one may have ended meanwhile
        if self._is_posted and not refusal:
            board.take_down(self._client, self._label, lease["metadata"]["name"])
            self._is_posted = False
        return refusal

    def _post(self, lease: dict[str, Any], members: Collection[Member], write: Future[None]) -> None:
        """If the board fails, all depends on the write of the Lease, however long that takes."""
        name = lease["metadata"]["name"]
        try:
            board.post(self._client, self._label, name, lease, self._outdated(name, members))
            self._is_posted = True
        except ApiError as error:
            log.debug("cannot post on the board", extra={"fields": {"error": str(error)}})
            if refusal := _failure_of(write, 2 * _LONGEST_WRITE):
                raise refusal from None

    def _put(self, lease: dict[str, Any], *, keeps_name: bool) -> None:
        """A Lease is named for its address, so the API server gives each address to one member."""
        _, wanted = decode_member(msgspec.json.encode(lease))
        # A second conflict is with the other kind of member, whose Leases we do not list.
        for _attempt in range(2):
            held = watch.list_all(self._client, replace(self._leases, name=wanted.name), 0).get(wanted.name)
            if held and not (held.is_nobody or self._is_ours(held)):
                break
            if held:
                self._warn_of_a_twin(held, wanted.announcement)
            try:
                stored = self._send(lease, held, _LONGEST_WRITE)
            except ConflictError:
                if held or keeps_name:
                    raise
            else:
                self._renewed_as = wanted.announcement
                return _require_all_of(stored, lease)
        raise _TakenError

    def _send(self, lease: dict[str, Any], held: Member | None, timeout: float, **query: str) -> bytes:
        """In place of the one that is `held`, if any. Returns what the API server has made of it."""
        call = partial(self._client.call, query=query, timeout=timeout)
        if not held:
            return call("POST", self._leases.path, body=lease)
        body = lease | {"metadata": lease["metadata"] | {"resourceVersion": held.version}}
        return call("PUT", f"{self._leases.path}/{held.name}", body=body)

    def _outdated(self, name: str, members: Collection[Member]) -> list[str]:
        """What we posted under another name, and the least recently posted of too many."""
        kind = KINDS[self._label]
        posted = {each.name: each for each in members if type(each) is kind and each.is_on_board}
        posted.pop(name, None)
        others = sorted(posted.values(), key=lambda each: each.posted, reverse=True)
        return [
            each.name for place, each in enumerate(others) if place >= _MOST_POSTED or self._is_ours(each)
        ]

    def _warn_of_a_twin(self, held: Member, announcement: Announcement) -> None:
        if self._renewed_as and held.announcement not in (self._renewed_as, announcement, SILENT):
            log.warning(
                "another process announces our key; replicas must not share a --key-file",
                extra={"fields": {"lease": held.name, "endpoint": held.announcement.endpoint}},
            )

    def _is_ours(self, member: Member) -> bool:
        return member.announcement.key == self._key and type(member) is KINDS[self._label]

    def _offsets(self, holders: dict[str, Member]) -> list[int]:
        """The one that we hold or held, and then the free ones, from where our key says."""
        count = min(network.num_addresses for network in self._config.tunnel_networks) - 2
        start = int.from_bytes(hashlib.sha256(self._key.encode()).digest())
        offsets = [1 + (start + step) % count for step in range(min(count, _MOST_OFFSETS_TRIED))]
        held, free = [], []
        for offset in offsets if self._offset is None else [self._offset, *offsets]:
            if not (holder := holders.get(self._name(offset))) or holder.is_nobody:
                free.append(offset)
            elif self._is_ours(holder):
                held.append(offset)
                break
        return list(dict.fromkeys(held + free))

    def _addresses(self, offset: int) -> list[str]:
        return [str(network.network_address + offset) for network in self._config.tunnel_networks]

    def _name(self, offset: int) -> str:
        first = self._config.tunnel_networks[0].network_address + offset
        return "kubeletdnat-" + first.exploded.replace(".", "-").replace(":", "-")

    def _lease(self, offset: int, announcement: Announcement, report: Report) -> dict[str, Any]:
        notes = announcement.annotations() | report.annotations()
        notes[ADDRESSES_ANNOTATION] = ",".join(self._addresses(offset))
        notes[SETTINGS_ANNOTATION] = self._config.shared_settings
        notes[LANES_ANNOTATION] = "0,1" if self._config.role.relays and self._config.twins else ""
        notes[INSTALLS_ANNOTATION] = "true" if self._config.gateway_image else ""
        return {
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {
                "name": self._name(offset),
                "namespace": self._config.member_namespace,
                "labels": {self._label: "true"},
                "annotations": {name: value for name, value in notes.items() if value},
            },
            "spec": {
                "holderIdentity": socket.gethostname(),
                "leaseDurationSeconds": math.ceil(self._config.member_ttl),
                "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            },
        }


def _failure_of(write: Future[None], patience: float) -> ApiError | None:
    try:
        write.result(patience)
    except TimeoutError:
        return ApiError("the write of our Lease is slow, as when a webhook delays it")
    except ApiError as error:
        return error
    return None


def _require_all_of(stored: bytes, lease: dict[str, Any]) -> None:
    sent, kept = lease["metadata"], decode_or(Object(), stored).metadata
    if sent["labels"].items() - kept.labels.items() or sent["annotations"].items() - kept.annotations.items():
        raise ApiError("admission has changed the labels or annotations of our Lease")
