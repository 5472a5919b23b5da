"""Connections that are left waiting while something is mended."""

import select
import socket

from tests.lab import KUBELET_PORT, Stream


def begin_connect(host, address):
    connection = host.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    connection.setblocking(False)
    connection.connect_ex((address, KUBELET_PORT))
    return connection


def who_answers(connection, timeout):
    assert select.select([], [connection], [], timeout)[1], "it still hangs"
    with Stream(connection) as stream:
        return stream.answer.name


def is_reset(stream):
    """Sends nothing, like a client that follows a log."""
    if select.select([stream.socket], [], [], 10)[0]:
        return stream.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) != 0
    return False
