"""A WireGuard handshake from a clock that is ahead, since a test may not set the machine's clock.

The responder then takes that peer's real handshakes for replays, as if its clock had stepped back.
The steps are those of section 5.4.2 of the WireGuard paper.
"""

import base64
import hmac
import socket
import struct
import time
from hashlib import blake2s

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from .host import Host
from .mesh import INTERFACE, Machine
from .waiting import eventually

_TAI64_EPOCH = 2**62 + 10
_INITIATION, _RESPONSE = 1, 2


def call_from_the_future(caller: Machine, callee: Machine, endpoint: tuple[str, int], seconds: int) -> None:
    """With the caller's key, from its host. Returns once the callee has accepted it."""
    private, public = caller.wg("show", INTERFACE, "private-key"), callee.key
    eventually(lambda: is_answered(caller.host, private, public, endpoint, seconds), 30)


def is_answered(host: Host, private: str, public: str, endpoint: tuple[str, int], ahead: int = 0) -> bool:
    """On a fresh flow each time, since a balancer may pick another replica."""
    own = X25519PrivateKey.from_private_bytes(base64.b64decode(private))
    with host.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp:
        udp.settimeout(0.3)
        udp.sendto(_initiation(own, base64.b64decode(public), time.time() + ahead), endpoint)
        try:
            return udp.recv(256)[0] == _RESPONSE
        except TimeoutError:
            return False


def _initiation(own: X25519PrivateKey, other: bytes, when: float) -> bytes:
    ephemeral, responder = X25519PrivateKey.generate(), X25519PublicKey.from_public_bytes(other)
    chain = _hash(b"Noise_IKpsk2_25519_ChaChaPoly_BLAKE2s")
    digest = _hash(_hash(chain, b"WireGuard v1 zx2c4 Jason@zx2c4.com"), other)
    message = struct.pack("<II", _INITIATION, 1) + (public := ephemeral.public_key().public_bytes_raw())
    chain, digest = _derive(chain, public)[0], _hash(digest, public)
    timestamp = struct.pack(">QI", _TAI64_EPOCH + int(when), int(when % 1 * 1e9))
    for key, plain in ((ephemeral, own.public_key().public_bytes_raw()), (own, timestamp)):
        chain, secret = _derive(chain, key.exchange(responder))
        sealed = ChaCha20Poly1305(secret).encrypt(bytes(12), plain, digest)
        message, digest = message + sealed, _hash(digest, sealed)
    return with_macs(message, other)


def with_macs(message: bytes, callee: bytes) -> bytes:
    """Whoever knows the callee's public key can make them."""
    return message + blake2s(message, key=_hash(b"mac1----", callee), digest_size=16).digest() + bytes(16)


def _hash(*parts: bytes) -> bytes:
    return blake2s(b"".join(parts)).digest()


def _derive(chain: bytes, material: bytes) -> tuple[bytes, bytes]:
    root = hmac.digest(chain, material, "blake2s256")
    first = hmac.digest(root, b"\1", "blake2s256")
    return first, hmac.digest(root, first + b"\2", "blake2s256")
