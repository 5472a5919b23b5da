"""Answers as a sidecar at each of its host's addresses, for more pods than real sidecars would fit.

Usage: stand_ins.py METRICS_FILE [ADDRESS_THAT_HANGS...]
"""

import asyncio
import base64
import hashlib
import json
import sys
from contextlib import closing, suppress
from pathlib import Path

METRICS, HANGING = Path(sys.argv[1]).read_bytes(), set(sys.argv[2:])


async def answer(reader, writer):
    address = writer.get_extra_info("sockname")[0]
    with closing(writer), suppress(OSError, asyncio.IncompleteReadError):
        request = await reader.readuntil(b"\r\n\r\n")
        if address in HANGING:
            await reader.read()
            return
        key = base64.b64encode(hashlib.sha256(address.encode()).digest()).decode()
        body = (
            METRICS if b"/metrics" in request else json.dumps({"publicKey": key, "listenPort": 7838}).encode()
        )
        writer.write(
            b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )


async def main():
    server = await asyncio.start_server(answer, "0.0.0.0", 8090, backlog=1024)
    print("serving", flush=True)
    await server.serve_forever()


asyncio.run(main())
