"""A server that answers from a script, for faults that a real kube-apiserver cannot be made to show."""

import base64
import contextlib
import http.client
import json
import queue
import socket
import ssl
import threading
import time
from dataclasses import dataclass
from urllib.parse import parse_qsl, urlsplit

from tests.lab import Authority, node

TOKEN = "scripted-s3cret-token"


class Server:
    """Serves each connection on a thread, on a host's loopback interface, until the lab ends."""

    def __init__(self, lab, host, tls=None):
        self.host = host
        self.ended = threading.Event()
        self._tls = tls
        self._open = set()
        self._listener = host.socket()
        self._listener.bind(("127.0.0.1", 0))
        self._listener.listen()
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()
        lab.defer(self._close)

    def serve(self, connection):
        raise NotImplementedError

    def _accept(self):
        with contextlib.suppress(OSError):
            while not self.ended.is_set():
                threading.Thread(target=self._handle, args=self._listener.accept()[:1], daemon=True).start()

    def _handle(self, connection):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            if self._tls:
                connection = self._tls.wrap_socket(connection, server_side=True)
            self._open.add(connection)
            self.serve(connection)
        self._open.discard(connection)
        connection.close()

    def _close(self):
        self.ended.set()
        for each in [self._listener, *self._open.copy()]:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(each, socket.SHUT_RDWR)
        self._listener.close()


def serving(authority):
    identity = authority.issue("scripted", hosts=["127.0.0.1"])
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(identity.certificate, identity.key)
    return context


@dataclass
class Seen:
    query: dict
    headers: http.client.HTTPMessage
    time: float

    def __str__(self):
        if "watch" in self.query:
            return f"watch {self.query['resourceVersion']}"
        return f"list {self.query.get('continue', '')}{self.query.get('resourceVersion', '')}".strip()


class ScriptedApi(Server):
    """Each request takes the next reply, and waits if there is none yet."""

    def __init__(self, lab, host):
        authority = Authority(host.directory / "scripted")
        self.seen, self.version = [], 10**9
        self._replies = queue.SimpleQueue()
        super().__init__(lab, host, serving(authority))
        cluster = {
            "server": f"https://127.0.0.1:{self.port}",
            "certificate-authority-data": base64.b64encode(authority.certificate.read_bytes()).decode(),
        }
        config = {
            "current-context": "lab",
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "lab", "user": {"token": TOKEN}}],
        }
        self.kubeconfig = host.directory / "scripted/kubeconfig"
        self.kubeconfig.write_text(json.dumps(config))

    def script(self, *replies):
        for reply in replies:
            self._replies.put(reply)

    def asked(self):
        """The requests so far, such as `["list", "list page-2", "watch 10"]`."""
        return [str(seen) for seen in self.seen]

    def serve(self, connection):
        with connection.makefile("rb") as reader:
            while line := reader.readline():
                query = dict(parse_qsl(urlsplit(line.split()[1].decode()).query))
                seen = Seen(query, http.client.parse_headers(reader), time.monotonic())
                if query == {"limit": "1"}:  # between two watches, for the version alone
                    connection.sendall(*page(self.version))
                    continue
                self.seen.append(seen)
                for piece in self._next_reply():
                    if piece is HANG:
                        reader.read()
                    if piece in (HANG, DROP):
                        return
                    connection.sendall(piece)

    def _next_reply(self):
        while not self.ended.is_set():
            with contextlib.suppress(queue.Empty):
                return self._replies.get(timeout=0.5)
        return [DROP]


# A reply is any iterable of bytes to send, and of these two.
DROP = object()
HANG = object()
END = b"0\r\n\r\n"


def answer(code, body, *headers):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = "\r\n".join([f"HTTP/1.1 {code} Scripted", f"Content-Length: {len(body)}", *headers])
    return [f"{head}\r\n\r\n".encode() + body]


def failure(code, *headers, message="scripted failure"):
    return answer(code, {"kind": "Status", "code": code, "message": message}, *headers)


def page(version, *items, more=""):
    metadata = {"resourceVersion": str(version), "continue": more}
    return answer(200, {"kind": "NodeList", "metadata": metadata, "items": items})


def stream(*chunks, then=END):
    head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    return [head, *(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks), then]


def drip(start):
    """`start`, and then a space at a time for a minute."""
    yield start
    for _ in range(1200):
        time.sleep(0.05)
        yield b" "


def line(kind, body):
    return json.dumps({"type": kind, "object": body}, ensure_ascii=False).encode() + b"\n"


def event(kind, version, name, address="10.1.1.11", **more):
    body = node(name, address, **more)
    body["metadata"]["resourceVersion"] = str(version)
    return line(kind, body)


def bookmark(version):
    return line("BOOKMARK", {"kind": "Node", "metadata": {"resourceVersion": str(version)}})


def error(code, **more):
    return line("ERROR", {"kind": "Status", "code": code, **more})
