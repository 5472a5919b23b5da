"""Webhooks, an aggregated API and a page, each of which answers with the server's name.

Usage: web_server.py NAME HTTP-PORT [HTTPS-PORT CERTIFICATE KEY]
It runs in a pod, so it uses the standard library alone.
"""

import json
import socketserver
import ssl
import sys
import threading
from http.server import BaseHTTPRequestHandler


class Handler(BaseHTTPRequestHandler):
    # One request to a connection, so that the API server cannot pool any.
    protocol_version = "HTTP/1.0"

    def do_GET(self) -> None:
        match self.path.partition("?")[0].split("/")[1:]:
            case [""] | ["apis", _, _, "name"]:
                self.reply({"servedBy": sys.argv[1]})
            case ["apis", group, version]:
                self.reply({"kind": "APIResourceList", "groupVersion": f"{group}/{version}", "resources": []})
            case _:
                self.send_error(404)

    def do_POST(self) -> None:
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = review.pop("request")
        if review["kind"] == "AdmissionReview":
            # A request is also allowed when no webhook was called, so we sign. A probe reads only the body.
            name = f"served by {sys.argv[1]}."
            response = {
                "allowed": request.get("name") != "probe",
                "status": {"message": name},
                "warnings": [name],
            }
        else:
            changes = {"apiVersion": request["desiredAPIVersion"], "servedBy": sys.argv[1]}
            converted = [thing | changes for thing in request["objects"]]
            response = {"result": {"status": "Success"}, "convertedObjects": converted}
        self.reply(review | {"response": {"uid": request["uid"], **response}})

    def reply(self, document: object) -> None:
        body = json.dumps(document).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def serve(port: str, tls: ssl.SSLContext | None = None) -> None:
    server = socketserver.ThreadingTCPServer(("", int(port)), Handler, bind_and_activate=False)
    server.request_queue_size = 1024
    server.server_bind()
    server.server_activate()
    if tls:
        # The handshake waits for the connection's own thread, where a silent client holds up no other.
        server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    threading.Thread(target=server.serve_forever).start()


if __name__ == "__main__":
    if sys.argv[3:]:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*sys.argv[4:])
        serve(sys.argv[3], context)
    serve(sys.argv[2])
    threading.Event().wait()
