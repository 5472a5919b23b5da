"""From whatever a shell or an editor saved, to UTF-8 with plain line ends."""

import codecs
import io
import json
import os
import re
import sys
from collections.abc import Iterator
from typing import BinaryIO

from kubeletdnat.cluster.files import limits
from kubeletdnat.errors import InputError

_CHUNK_BYTES = 2**20

# Kubernetes keeps names, addresses and label values to ASCII, so no repair can change a valid Node.
_REPAIRS = {
    "\ufeff": "",  # joining files leaves byte-order marks in the middle
    "\xa0": " ",  # indentation copied from a web page
    # Text that went through a wrong code page has C1 controls, which YAML forbids.
    **{chr(code): "\ufffd" for code in range(0x80, 0xA0)},
    # Bytes that are not UTF-8 arrive as surrogates. Most likely Windows wrote them.
    **{chr(0xDC00 + code): bytes([code]).decode("cp1252", "replace") for code in range(0x80, 0x100)},
    "\udca0": " ",
}
_REPAIRABLE = re.compile(f"[{''.join(_REPAIRS)}]")


def read_text(path: str) -> bytes:
    if path != "-":
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size > limits.MAX_BYTES:
                raise InputError(limits.TOO_LARGE)
            return _transcode(file)
    if sys.stdin is None:
        raise InputError("is closed")
    return _transcode(sys.stdin.buffer)


def place(text: bytes, offset: int) -> str:
    line = text.count(b"\n", 0, offset) + 1
    column = offset - text.rfind(b"\n", 0, offset)
    return f"line {line}, column {column}"


def _transcode(stream: BinaryIO) -> bytes:
    text = io.BytesIO()
    for piece in _decode(_chunks(stream)):
        # Checked as we go, so that /dev/zero or a disk image is refused at its first chunk.
        if "\0" in piece:
            text.write(_repair(piece[: piece.index("\0")]))
            where = place(text.getvalue(), text.tell())
            raise InputError(f"{where}: has a NUL byte, so it is binary, compressed or in mixed encodings")
        text.write(_repair(piece))
    # DOS tools end a file with Ctrl-Z.
    tail = text.getbuffer()[-8:].tobytes()
    if tail.rstrip().endswith(b"\x1a"):
        text.truncate(text.tell() - len(tail) + tail.index(b"\x1a"))
    return text.getvalue()


def _chunks(stream: BinaryIO) -> Iterator[bytes]:
    size = 0
    while chunk := stream.read(_CHUNK_BYTES):
        size += len(chunk)
        if size > limits.MAX_BYTES:
            raise InputError(limits.TOO_LARGE)
        yield chunk


def _decode(chunks: Iterator[bytes]) -> Iterator[str]:
    first = next(chunks, b"")
    encoding = json.detect_encoding(first).removesuffix("-sig")  # YAML 1.2 detects it by the same rule
    errors = "surrogateescape" if encoding == "utf-8" else "replace"
    characters = codecs.getincrementaldecoder(encoding)(errors)
    lines = io.IncrementalNewlineDecoder(characters, translate=True)
    yield lines.decode(first)
    yield from map(lines.decode, chunks)
    unfinished, _ = characters.getstate()
    if unfinished and encoding != "utf-8":
        raise InputError("ends inside a character: it is cut short, or is not text")
    yield lines.decode(b"", final=True)


def _repair(piece: str) -> bytes:
    if not piece.isascii():
        piece = _REPAIRABLE.sub(lambda found: _REPAIRS[found[0]], piece)
    return piece.encode()
