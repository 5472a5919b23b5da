"""Writing the gateways' objects, putting back what is deleted or edited, and removing them."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from kubeletdnat.cluster import watch
from kubeletdnat.cluster.api.failures import ConflictError, NotFoundError, decode_answer
from kubeletdnat.cluster.api.request import Request
from kubeletdnat.cluster.member import KINDS, leases
from kubeletdnat.config import Config
from kubeletdnat.errors import ApiError
from kubeletdnat.install import objects
from kubeletdnat.install.objects import Object

if TYPE_CHECKING:
    from kubeletdnat.cluster.api.client import Client, Session

# A webhook that is out of reach may hold each write this long.
TIMEOUT = 35.0
_RESTARTED = "kubectl.kubernetes.io/restartedAt"
_IMMUTABLE = re.compile("field is immutable|cannot change roleRef")
_ACCOUNT = "kubeletdnat.io/account"
# Of a ServiceAccount. Controllers add these.
_LEFT_ALONE = ("secrets", "imagePullSecrets")

log = logging.getLogger(__name__)


class Installer:
    """It replaces whole objects, since an apply would leave whatever somebody has added."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._right: dict[str, Object] = {}  # by path, as the API server has it when it is as we want
        self._account = ""  # its UID

    def mend(self, session: Session, may_write: Callable[[], bool]) -> None:
        """Raises ApiError. It stops at a failure, so no right is granted without what narrows it."""
        for wanted in objects.wanted(self._config):
            if wanted["kind"] == "Deployment":
                # The pods' tokens end with their account, so a new one needs new pods.
                wanted["spec"]["template"]["metadata"]["annotations"][_ACCOUNT] = self._account
            if not may_write():
                return
            uid = self._mend(session, wanted)["metadata"]["uid"]
            if wanted["kind"] == "ServiceAccount" and uid != self._account:
                self._account = uid
                self._right.clear()

    def _mend(self, session: Session, wanted: Object) -> Object:
        path = objects.path(wanted)
        try:
            live = _call(session, "GET", path)
        except NotFoundError:
            return self._write(session, "POST", wanted, "installed")
        if _essence(live) == self._right.get(path):
            return live
        replacement = _in_place_of(live, wanted)
        try:
            # Only the API server knows its defaults, and what admission adds.
            rehearsed = _call(session, "PUT", path, replacement, dryRun="All")
        except ApiError as error:
            if error.status != 422 or not _IMMUTABLE.search(str(error)):  # a policy refuses with 422 too
                raise
            # If it is our own object that is invalid, this raises, and the one that works stays.
            with contextlib.suppress(ConflictError):
                _call(session, "POST", objects.collection(wanted), wanted, dryRun="All")
            _call(session, "DELETE", path)
            return self._write(session, "POST", wanted, "put back")
        if _essence(rehearsed) != _essence(live):
            return self._write(session, "PUT", replacement, "updated")
        self._right[path] = _essence(live)
        return live

    def _write(self, session: Session, method: str, thing: Object, done: str) -> Object:
        path = objects.path(thing)
        stored = _call(session, method, path if method == "PUT" else objects.collection(thing), thing)
        self._right[path] = _essence(stored)
        fields = {"done": done, "kind": thing["kind"], "name": thing["metadata"]["name"]}
        log.info("wrote an object of the gateways", extra={"fields": fields})
        return stored


def remove(client: Client, config: Config) -> int:
    """Returns how many there were. The rights go first, or gateways would put their Leases back."""
    paths = [objects.path(each) for each in reversed(objects.wanted(config))]
    removed = sum(_delete(client, path) for path in paths)
    for label in KINDS:
        resource = leases(config.member_namespace, label)
        names = watch.list_all(client, resource, config.timeout)
        removed += sum(_delete(client, f"{resource.path}/{name}") for name in names)
    return removed


def _delete(client: Client, path: str) -> bool:
    with contextlib.suppress(NotFoundError):
        client.call("DELETE", path, timeout=TIMEOUT)
        return True
    return False


def _call(session: Session, method: str, path: str, body: object = None, **query: str) -> Object:
    query |= {"fieldManager": "kubeletdnat", "fieldValidation": "Strict"} if body else {}
    try:
        answer = session.fetch(Request(method, path, query, body), TIMEOUT)
    except ApiError:
        session.close()  # the next request connects afresh
        raise
    return decode_answer(answer, Object, f"the answer for {path} is not an object")


def _in_place_of(live: Object, wanted: Object) -> Object:
    """Others' labels and annotations stay, and so does the mark of `kubectl rollout restart`."""
    old, metadata = live["metadata"], dict(wanted["metadata"])
    metadata["resourceVersion"] = old["resourceVersion"]
    for field in ("labels", "annotations"):
        metadata[field] = old.get(field, {}) | metadata.get(field, {})
    if wanted["kind"] == "Deployment":
        notes = live["spec"]["template"]["metadata"].get("annotations", {})
        if _RESTARTED in notes:
            wanted["spec"]["template"]["metadata"]["annotations"][_RESTARTED] = notes[_RESTARTED]
    return wanted | {field: live[field] for field in _LEFT_ALONE if field in live} | {"metadata": metadata}


def _essence(thing: Object) -> Object:
    metadata = {field: thing["metadata"].get(field) for field in ("labels", "finalizers", "ownerReferences")}
    return thing | {"metadata": metadata, "status": None}
