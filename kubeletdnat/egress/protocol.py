"""What is said at the socket: HTTP's CONNECT, and `GET /` for the relay's tally."""

import json
import re
import socket
from enum import StrEnum
from typing import NamedTuple, TypedDict

from chains.addresses import split_host_port

LONGEST_HEAD = 4096
BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5)
ESTABLISHED = b"HTTP/1.1 200 OK\r\n\r\n"

_END_OF_HEAD = re.compile(rb"\r?\n\r?\n")
_REQUEST_LINE = re.compile(rb"(?:CONNECT ([!-~]{1,260})|GET /) HTTP/1\.[01]\r?\n")
# Doctor's and the probe's calls say nothing of whether the API server uses the socket.
_OURS = b"\r\nUser-Agent: kubeletdnat\r\n"
_LONGEST_REASON = 500


class Result(StrEnum):
    CONNECTED = "connected"
    BAD_REQUEST = "bad-request"
    UNMAPPED = "unmapped"
    TOO_MANY = "too-many"
    REFUSED = "refused"
    NO_ANSWER = "no-answer"


STATUS = {
    Result.CONNECTED: 200,
    Result.BAD_REQUEST: 400,
    Result.UNMAPPED: 403,
    Result.REFUSED: 502,
    Result.TOO_MANY: 503,
    Result.NO_ANSWER: 504,
}


class RefusalError(Exception):
    def __init__(self, result: Result, reason: str) -> None:
        super().__init__(reason)
        self.result = result

    def response(self) -> bytes:
        """The API server shows its user only the status line. A tenant's text must not end that early."""
        reason = re.sub("[^ -~]", "?", str(self)[:_LONGEST_REASON])
        head = f"HTTP/1.1 {STATUS[self.result]} kubeletdnat: {reason}\r\n"
        return f"{head}Content-Length: 0\r\nConnection: close\r\n\r\n".encode()


class Request(NamedTuple):
    host: str  # empty if it asks for the tally
    port: int
    is_ours: bool
    early: bytes  # what came after its head


class Tally(TypedDict):
    """Of the API server's calls, since the relay started."""

    calls: int
    retries: int
    streams: int  # open now
    results: dict[str, dict[str, int]]  # by the kind of target
    buckets: dict[str, list[int]]  # of the time to connect, with one more than `BUCKETS`
    seconds: dict[str, float]
    last_refusal: str


def parse_request(data: bytes) -> Request | None:
    """None while more must come. Raises RefusalError."""
    line = _REQUEST_LINE.match(data)
    if b"\n" in data and not line:
        raise RefusalError(Result.BAD_REQUEST, "this socket takes CONNECT HOST:PORT HTTP/1.1")
    if not (line and (end := _END_OF_HEAD.search(data, 0, LONGEST_HEAD))):
        if len(data) >= LONGEST_HEAD:
            raise RefusalError(Result.BAD_REQUEST, f"the request is longer than {LONGEST_HEAD} bytes")
        return None
    host, port = split_host_port((line[1] or b"").decode()) or ("", 0)
    if line[1] and not (host and port):
        raise RefusalError(Result.BAD_REQUEST, "the target is not HOST:PORT")
    return Request(host, port, _OURS in data[: end.end()], data[end.end() :])


def ask(path: str, target: str, timeout: float) -> socket.socket:
    """Sends our own request for `HOST:PORT`, or with none for the tally. Raises OSError."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(timeout)
        connection.connect(path)
        connection.sendall(
            f"{f'CONNECT {target}' if target else 'GET /'} HTTP/1.1".encode() + _OURS + b"\r\n"
        )
    except OSError:
        connection.close()
        raise
    return connection


def read_answer(connection: socket.socket) -> tuple[Result, str]:
    """With the reason for a refusal. Raises OSError."""
    line = connection.recv(LONGEST_HEAD).partition(b"\r")[0].decode("latin-1")
    for result, status in STATUS.items():
        if line.startswith(start := f"HTTP/1.1 {status} "):
            return result, line.removeprefix(start).removeprefix("kubeletdnat: ")
    raise ConnectionError("the socket gave no answer")


def read_tally(path: str, timeout: float) -> Tally | None:
    """None if the relay is too crowded to tell. Raises OSError."""
    with ask(path, "", timeout) as connection, connection.makefile("rb") as answer:
        status = answer.readline()
        if status.startswith(b"HTTP/1.1 503 "):
            return None
        try:
            tally: Tally = json.loads(answer.read().partition(b"\r\n")[2])
        except ValueError:
            raise ConnectionError("what answers there is not our relay") from None
    return tally
