"""Proxies that lead to the lab's API server, whatever they are asked for, and note what that was."""

import contextlib
import http.client
import select
import struct

from tests.integration.scripted_api import Server


class Proxy(Server):
    def __init__(self, lab, host, api, tls=None):
        self.api = api
        self.targets = []
        super().__init__(lab, host, tls)

    def serve(self, connection):
        with connection.makefile("rb", buffering=0) as reader:
            self.targets.append(self.negotiate(reader, connection))
        with self.host.dial(self.api.address, self.api.port) as upstream, contextlib.suppress(ValueError):
            other = {connection: upstream, upstream: connection}
            while ready := select.select(list(other), [], [], 30)[0]:
                if not (data := ready[0].recv(1 << 16)):
                    return
                other[ready[0]].sendall(data)


class HttpProxy(Proxy):
    def negotiate(self, reader, connection):
        target = reader.readline().split()[1].decode()
        self.headers = http.client.parse_headers(reader)
        connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        return target


class SocksProxy(Proxy):
    def negotiate(self, reader, connection):
        reader.read(reader.read(2)[1])
        connection.sendall(b"\x05\x00")
        assert reader.read(4) == b"\x05\x01\x00\x03", "expected a CONNECT to a name"
        name = reader.read(reader.read(1)[0]).decode()
        (port,) = struct.unpack("!H", reader.read(2))
        connection.sendall(b"\x05\x00\x00\x01" + bytes(6))
        return f"{name}:{port}"
