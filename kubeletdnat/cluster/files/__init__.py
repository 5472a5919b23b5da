"""Nodes from a file: bytes -> UTF-8 text -> JSON documents -> Nodes.

Reading too few Nodes would delete working rules, so input that is not a whole node list is refused.
A refusal gives a place and a cause but does not quote the input, which may be a kubeconfig or a Secret.
"""

import io
import json
import os
import re
import sys

import msgspec

from kubeletdnat.cluster.files import limits
from kubeletdnat.cluster.files.objects import Finder
from kubeletdnat.cluster.node import Node
from kubeletdnat.config.selector import Selector
from kubeletdnat.errors import InputError

# Marks of joined files, DOS's Ctrl-Z, and controls that YAML forbids. No name or address holds one.
_LITTER = re.compile("[\ufeff\x1a\x80-\x9f]")
# YAML may open with a bracket too, but then its first key is unquoted or it has `---` lines.
_JSON_START = re.compile(rb'\s*+(?=[\[{])[\[\s]*+(?:\{\s*+)?(?:["\]}]|\Z)')
# Common mistakes, of which a parser's complaint would not help.
_MISTAKES = {
    rb"NAME +STATUS |Name: +\S+\nRoles:": "is kubectl's text for people; use `kubectl get nodes -o json`",
    rb"```": "opens with a Markdown fence; remove the lines with ```",
    rb"(\{\s*+)?/[/*]": "opens with a comment, which JSON does not allow",
}
# A pod can print anything, so its log cannot be told from the objects.
_HAS_POD_LOGS = "has pod logs in it; use the nodes.json of `kubectl cluster-info dump --output-directory`"


def read_nodes(path: str, selector: Selector | None = None) -> list[Node]:
    """The selected Nodes of a file, or of standard input for "-", in the file's order."""
    text = b""
    try:
        text = _read_text(path)
        return Finder(selector).nodes_in(_documents(text))
    except InputError as error:
        cause = _HAS_POD_LOGS if b"\n==== START logs for " in text else str(error)
    except OSError as error:
        cause = f"cannot be read: {error.strerror or error}"
    except RecursionError:
        cause = limits.TOO_DEEP
    except MemoryError:
        cause = "does not fit in memory"
    name = path if path and path.isprintable() else repr(path)
    raise InputError(f"{'standard input' if path == '-' else name}: {cause}")


def _read_text(path: str) -> bytes:
    """A piece at a time, so that a pipe or a device is refused before it has filled the memory."""
    if path == "-" and sys.stdin is None:
        raise InputError("is closed")
    with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
        if os.fstat(file.fileno()).st_size > limits.MAX_BYTES:
            raise InputError(limits.TOO_LARGE)
        reader = io.TextIOWrapper(file, json.detect_encoding(file.peek()), errors="replace")
        text, size = io.BytesIO(), 0
        while piece := reader.read(2**20):
            if (size := size + len(piece)) > limits.MAX_BYTES:
                raise InputError(limits.TOO_LARGE)
            if "\0" in piece:
                raise InputError("has a NUL byte, so it is binary, compressed or in mixed encodings")
            text.write((piece if piece.isascii() else _LITTER.sub("", piece).replace("\xa0", " ")).encode())
    return text.getvalue()


def _documents(text: bytes) -> list[msgspec.Raw]:
    """Broken JSON is not tried as YAML, which would take a comment or a curly quote as part of a key."""
    if _JSON_START.match(text) and b"\n---" not in text:
        try:
            return msgspec.json.Decoder(msgspec.Raw).decode_lines(text)  # takes any sequence of values
        except msgspec.DecodeError as error:
            if found := re.fullmatch(r"JSON is malformed: (.*) \(byte (\d+)\)", str(error)):
                raise InputError(f"{_place(text, int(found[2]))}: bad JSON: {found[1]}") from None
            raise InputError(f"{_place(text, len(text))}: the JSON is cut short") from None
    for opening, cause in _MISTAKES.items():
        if re.match(rb"\s*+(?:%b)" % opening, text):
            raise InputError(cause)
    from kubeletdnat.cluster.files import yaml_documents  # slow to import, and JSON does without

    return yaml_documents.convert(text)


def _place(text: bytes, offset: int) -> str:
    line, column = text.count(b"\n", 0, offset) + 1, offset - text.rfind(b"\n", 0, offset)
    return f"line {line}, column {column}"
