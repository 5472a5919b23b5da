"""A bounded flood for the lab's own router. Each burst comes from a new port, and it prints the count.

Usage: flood.py ADDRESS:PORT SECONDS PACKETS_A_SECOND HANDSHAKE_IN_HEX SOURCE...
"""

import itertools
import os
import socket
import sys
import time
from contextlib import suppress

endpoint, seconds, rate, known, *sources = sys.argv[1:]
host, port = endpoint.split(":")
KINDS = [
    lambda: b"\1\0\0\0" + os.urandom(144),
    lambda: os.urandom(os.urandom(1)[0]),
    lambda: bytes.fromhex(known) or b"\1\0\0\0" + os.urandom(144),
    lambda: b"\4\0\0\0" + os.urandom(144),
]

print("flooding", flush=True)
began, sent = time.monotonic(), 0
for source in itertools.islice(itertools.cycle(sources), int(float(seconds) * int(rate)) // len(KINDS)):
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp, suppress(OSError):
        udp.bind((source, 0))
        for kind in KINDS:
            udp.sendto(kind(), (host, int(port)))
    sent += len(KINDS)
    if (ahead := began + sent / int(rate) - time.monotonic()) > 0.002:
        time.sleep(ahead)
print(f"sent {sent / (time.monotonic() - began):.0f} a second")
