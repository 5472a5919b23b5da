"""A webhook that allows all, keeps its connections, and costs little. Usage: PORT CERTIFICATE KEY"""

import asyncio
import json
import re
import ssl
import sys
from contextlib import suppress


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError, asyncio.IncompleteReadError):
        while head := await reader.readuntil(b"\r\n\r\n"):
            review = json.loads(await reader.readexactly(int(re.search(rb"Length: (\d+)", head)[1])))
            response = {"uid": review.pop("request")["uid"], "allowed": True, "warnings": ["judged"]}
            body = json.dumps(review | {"response": response}).encode()
            head = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
            writer.write(head % len(body) + body)
    writer.close()


async def main() -> None:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*sys.argv[2:])
    server = await asyncio.start_server(serve, "0.0.0.0", int(sys.argv[1]), ssl=tls, backlog=1024)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
