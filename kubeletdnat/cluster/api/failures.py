"""The ways in which a request fails, sorted by what to do next."""

import re
import time
from email.utils import mktime_tz, parsedate_tz
from typing import TypeVar

import msgspec

from kubeletdnat.errors import ApiError

T = TypeVar("T")
Json = bytes | bytearray | memoryview | msgspec.Raw | str

# What msgspec raises for bad input: the second for a string that is not UTF-8, the third for deep nesting.
UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_MAX_QUOTE = 400
# No role would help, and only the message tells.
_BY_ADMISSION = re.compile(r'^admission webhook "|is forbidden: ValidatingAdmissionPolicy ')


class UnreachableError(ApiError):
    """No connection was made. Asking again costs the server nothing."""


class OverdueError(ApiError):
    """The server did not finish its answer in the time that it had."""


class TrustError(ApiError):
    """The server's certificate is not the expected one, or our own credential cannot be had."""


class GarbledError(ApiError):
    """The answer is not what the API defines, so what it meant to say is lost."""


class StaleVersionError(ApiError):
    """The server cannot go on from our resource version or continue token."""


class NotFoundError(ApiError):
    """There is no such object."""


class ConflictError(ApiError):
    """Another write to the object came first. A webhook's refusal is none, whatever code it chooses."""


def may_pass(error: ApiError) -> bool:
    """Whether the failure can end without somebody changing the configuration."""
    if isinstance(error, TrustError):
        return False
    return error.status is None or error.status in (408, 410, 429) or error.status >= 500


def decode_answer(raw: Json, kind: type[T], complaint: str) -> T:
    try:
        return msgspec.json.decode(raw, type=kind)
    except UNDECODABLE as error:
        raise GarbledError(f"{complaint}: {one_line(str(error))}") from None


def decode_or(default: T, raw: Json) -> T:
    """As a value of the default's type, if it is one."""
    try:
        return msgspec.json.decode(raw, type=type(default))
    except UNDECODABLE:
        return default


class _Cause(msgspec.Struct):
    reason: str = ""


class _Details(msgspec.Struct, rename="camel"):
    causes: list[_Cause] | None = None
    retry_after_seconds: int = 0


class _Status(msgspec.Struct):
    code: int = 0
    message: str = ""
    details: _Details | None = None


def refusal(action: str, body: bytes, code: int | None = None, retry_after: str = "") -> ApiError:
    """The error for a Status, which came as an HTTP response with `code`, or else as an ERROR event."""
    status = decode_or(_Status(), body)  # a load balancer may send a page of HTML
    code = code or status.code
    if not code:
        return GarbledError(f"cannot {action}: the server reported an error without a code")
    details = status.details or _Details()
    message = f"cannot {action}: HTTP {code}"
    if status.message:
        message += f": {one_line(status.message)}"
    if code == 401:
        message += f"; the credential is missing, expired or unknown, and needs a role that may {action}"
    elif code == 403 and not _BY_ADMISSION.search(status.message):
        message += f"; grant a role that may {action}"
    ahead_of_server = any(cause.reason == "ResourceVersionTooLarge" for cause in details.causes or ())
    kind = ApiError
    if code == 410 or ahead_of_server:
        kind = StaleVersionError
    elif code == 409 and not _BY_ADMISSION.search(status.message):
        kind = ConflictError
    elif code == 404:
        kind = NotFoundError
    pause = _seconds(retry_after) or details.retry_after_seconds
    return kind(message, status=code, retry_after=pause, action=action)


def one_line(text: str) -> str:
    """Somebody else's text, made fit for a terminal and a log."""
    return "".join(char if char.isprintable() else " " for char in text[:_MAX_QUOTE]).strip()


def _seconds(retry_after: str) -> float:
    """Retry-After is a number of seconds or a date."""
    try:
        date = parsedate_tz(retry_after)
        return max(0.0, mktime_tz(date) - time.time() if date else float(int(retry_after)))
    except (ValueError, OverflowError):
        return 0.0
