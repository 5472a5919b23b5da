"""An OIDC issuer, whose every token makes the API server fetch its keys afresh."""

import base64
import json
import ssl
import threading
import time
import uuid
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler
from socketserver import TCPServer

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from .apiserver import ApiServer
from .host import Host


class Issuer:
    def __init__(self, api: ApiServer, host: Host, address: str, port: int) -> None:
        """The API server must then start with `flags`."""
        self._api, self._url = api, f"https://{address}:{port}"
        self.flags = [
            f"--oidc-issuer-url={self._url}",
            "--oidc-client-id=lab",
            f"--oidc-ca-file={api.authority.certificate}",
        ]
        self._key = rsa.generate_private_key(65537, 2048)
        identity = api.authority.issue("issuer", hosts=[address])
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(identity.certificate, identity.key)
        with host.namespaces.network():
            self._server = TCPServer(("", port), _Handler)
        self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self._server.document = {"issuer": self._url, "jwks_uri": f"{self._url}/keys", "keys": []}
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def signs_a_user_in(self) -> bool:
        name, modulus = uuid.uuid4().hex, self._key.public_key().public_numbers().n.to_bytes(256)
        self._server.document["keys"] = [{"kty": "RSA", "kid": name, "e": "AQAB", "n": _encode(modulus)}]
        claims = {"iss": self._url, "aud": "lab", "sub": "user", "exp": int(time.time()) + 600}
        signed = ".".join(
            _encode(json.dumps(each).encode()) for each in ({"alg": "RS256", "kid": name}, claims)
        )
        token = f"{signed}.{_encode(self._key.sign(signed.encode(), padding.PKCS1v15(), hashes.SHA256()))}"
        api, tls = self._api, ssl.create_default_context(cafile=self._api.authority.certificate)
        with closing(HTTPConnection(api.address)) as connection:
            connection.sock = tls.wrap_socket(
                api.host.dial(api.address, api.port), server_hostname=api.address
            )
            connection.request("GET", "/api", headers={"Authorization": f"Bearer {token}"})
            return connection.getresponse().status == 200


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        """One document serves as both the discovery and the key set."""
        self.send_response_only(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(self.server.document).encode())


def _encode(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()
