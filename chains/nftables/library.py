"""The few calls of libnftables that we need. In-process, they cost far less than running `nft`."""

import ctypes
import functools

from chains.errors import KernelError, TooLargeError, UnavailableError
from chains.nfnetlink import generation

# NFT_CTX_OUTPUT_NUMERIC_PRIO: which priorities have names differs between versions.
_NUMERIC_PRIORITY = 1 << 8
_JSON = 1 << 4

_POINTER, _TEXT, _INT = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int
_SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "nft_ctx_new": (_POINTER, [ctypes.c_uint32]),
    "nft_ctx_free": (None, [_POINTER]),
    "nft_ctx_buffer_output": (_INT, [_POINTER]),
    "nft_ctx_buffer_error": (_INT, [_POINTER]),
    "nft_ctx_get_output_buffer": (_TEXT, [_POINTER]),
    "nft_ctx_get_error_buffer": (_TEXT, [_POINTER]),
    "nft_ctx_output_set_flags": (None, [_POINTER, ctypes.c_uint]),
    "nft_ctx_set_dry_run": (None, [_POINTER, ctypes.c_bool]),
    "nft_run_cmd_from_buffer": (_INT, [_POINTER, _TEXT]),
}


@functools.cache
def _load() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libnftables.so.1")
    except OSError as error:
        raise UnavailableError("libnftables is not installed") from error
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


class Context:
    def __init__(self, *, prints_json: bool = False) -> None:
        self._library = _load()
        generation()  # where netfilter cannot be reached, the library would end the process
        self._handle = self._library.nft_ctx_new(0)
        self._library.nft_ctx_buffer_output(self._handle)
        self._library.nft_ctx_buffer_error(self._handle)
        self._library.nft_ctx_output_set_flags(self._handle, _JSON if prints_json else _NUMERIC_PRIORITY)

    def run(self, script: str) -> str:
        """Run the script as one transaction, and return what it prints."""
        status = self._library.nft_run_cmd_from_buffer(self._handle, script.encode())
        # Fetching a buffer also rewinds it.
        output: bytes = self._library.nft_ctx_get_output_buffer(self._handle)
        complaint: bytes = self._library.nft_ctx_get_error_buffer(self._handle)
        if status != 0:
            raise _explain(complaint.decode(errors="replace"))
        return output.decode(errors="surrogateescape")

    def check(self, script: str) -> None:
        """Have the kernel try the transaction and roll it back."""
        self._library.nft_ctx_set_dry_run(self._handle, True)
        try:
            self.run(script)
        finally:
            self._library.nft_ctx_set_dry_run(self._handle, False)

    def close(self) -> None:
        self._library.nft_ctx_free(self._handle)


def _explain(complaint: str) -> KernelError:
    # The first error and the line that it quotes. A failed transaction repeats it for every command.
    message = "nft failed: " + " at: ".join(line.strip()[:200] for line in complaint.splitlines()[:2] if line)
    return TooLargeError(message) if "Message too long" in complaint else KernelError(message)
