"""Running a tool with a deadline."""

import contextlib
import os
import shutil
import signal
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from chains import lock
from chains.errors import KernelError

# Generous, since the container may have a tenth of a core. Long input gets more.
DEADLINE_SECONDS = 20.0
_BYTES_PER_EXTRA_SECOND = 100_000
_MESSAGE_LIMIT = 600


class Output(NamedTuple):
    """The streams stay apart: merged, a warning can land in the middle of a rule."""

    status: int
    stdout: str
    stderr: str

    def complaint(self) -> str:
        """Why it failed, on one line of bounded length."""
        lines = [line for line in self.stderr.splitlines() if not line.startswith("# Warning")]
        return " ".join(" ".join(lines).split())[-_MESSAGE_LIMIT:] or f"exit status {self.status}"


def find_tool(name: str) -> str | None:
    """Look on PATH, then where distributions keep tools that a user's PATH leaves out."""
    return shutil.which(name) or shutil.which(name, path="/usr/local/sbin:/usr/sbin:/sbin")


def run_tool(command: Sequence[str], stdin: str = "") -> Output:
    name = os.path.basename(command[0])
    deadline = DEADLINE_SECONDS + len(stdin) / _BYTES_PER_EXTRA_SECOND
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            # If we are killed, the tool may still commit. Our successor must wait for that.
            pass_fds=lock.held_descriptors(),
        )
    except OSError as error:
        raise KernelError(f"cannot run {name}: {error.strerror}") from error
    with process:
        try:
            stdout, stderr = process.communicate(stdin.encode(errors="surrogateescape"), deadline)
        except BaseException as error:
            # The whole group, since the tool may be a wrapper script.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            if isinstance(error, subprocess.TimeoutExpired):
                raise KernelError(f"{name} did not finish in {deadline:.0f} s and was killed") from None
            raise
    return Output(
        process.returncode, stdout.decode(errors="surrogateescape"), stderr.decode(errors="replace")
    )
