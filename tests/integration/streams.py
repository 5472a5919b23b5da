"""What becomes of connections while gateways change."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


def is_reset(stream, timeout=15):
    """While it only listens, as a download does."""
    stream.socket.settimeout(timeout)
    try:
        stream.socket.recv(1)
    except (ConnectionAbortedError, ConnectionResetError):
        return True
    except TimeoutError:
        pass
    return False


@contextmanager
def connects(replica, address):
    """Connects all the while, and reads each greeting. Gives the list of errors."""
    errors, count, is_over = [], 0, False

    def keep_connecting():
        nonlocal count
        while not is_over:
            try:
                replica.host.stream(address, timeout=10).close()
            except OSError as error:
                errors.append(repr(error))
            count += 1
            time.sleep(0.01)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(keep_connecting)
        try:
            yield errors
        finally:
            is_over = True
    assert count > 10
