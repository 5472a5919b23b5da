"""Running iptables-save and iptables-restore, and saying what to change when they fail."""

import re

from chains.errors import NEEDS_NET_ADMIN, KernelError, NotPermittedError, TooLargeError, UnavailableError
from chains.iptables import legacy
from chains.iptables.save import Chains, parse
from chains.process import Output, find_tool, run_tool

_LOCK_WAIT_SECONDS = 5
_FAILED_LINE = re.compile(r"line:? ([0-9]+)")
_NO_SUPPORT = ("Table does not exist", "not supported")
_REMEDIES = {
    "lock file": "mount a writable /run, or point XTABLES_LOCKFILE at a writable file",
    "holding the xtables lock": f"it was held for over {_LOCK_WAIT_SECONDS} s; `lslocks` names the holder",
}


class Tools:
    """The pair of tools for one variant ("nft" or "legacy") and one address family."""

    def __init__(self, variant: str, family: int) -> None:
        self._variant, self._family = variant, family
        self._stem = "iptables" if family == 4 else "ip6tables"
        self._paths: dict[str, str] = {}

    def read(self, table: str) -> Chains:
        text = self.save(table)
        return {} if text is None else parse(text, table)

    def save(self, table: str) -> str | None:
        """None if it is a legacy table that does not exist."""
        if self._variant == "legacy" and not legacy.is_loaded(self._family, table):
            return None
        output = run_tool([self.path("save"), "-t", table])
        if output.status != 0:
            raise self._explain("save", output)
        return output.stdout

    def write(self, script: str) -> None:
        command = [self.path("restore"), "--noflush", f"--wait={_LOCK_WAIT_SECONDS}"]
        output = run_tool(command, script)
        if output.status != 0:
            raise self._explain("restore", output, script)

    def path(self, verb: str) -> str:
        if verb not in self._paths:
            name = f"{self._stem}-{self._variant}-{verb}"
            if not (path := find_tool(name) or self._plain_tool(verb)):
                raise UnavailableError(f"{name} is not installed")
            self._paths[verb] = path
        return self._paths[verb]

    def _plain_tool(self, verb: str) -> str | None:
        """Some distributions ship one variant, under the plain name only."""
        path = find_tool(f"{self._stem}-{verb}")
        is_nft = path is not None and "nf_tables" in run_tool([path, "--version"]).stdout
        return path if is_nft == (self._variant == "nft") else None

    def _explain(self, verb: str, output: Output, script: str = "") -> KernelError:
        complaint = output.complaint()
        message = f"{self._stem}-{self._variant}-{verb} failed: {complaint}"
        if "Message too long" in complaint:
            return TooLargeError(message)
        if verb == "save" and any(sign in complaint for sign in _NO_SUPPORT):
            return UnavailableError(message)
        for sign, remedy in _REMEDIES.items():
            if sign in complaint:
                return KernelError(f"{message} ({remedy})")
        if any(sign in complaint for sign in ("Permission denied", "not permitted", "unable to initialize")):
            also = " and NET_RAW" if self._variant == "legacy" else ""
            return NotPermittedError(f"{message} ({NEEDS_NET_ADMIN}{also})")
        if failed := _FAILED_LINE.search(complaint):
            line = int(failed[1])
            return KernelError(
                f"{message} (around: {' | '.join(script.splitlines()[max(0, line - 2) : line + 1])})"
            )
        return KernelError(message)
