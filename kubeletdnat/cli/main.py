"""The entry point: from arguments to a command, and from its errors to one line and an exit status."""

import contextlib
import gc
import importlib
import io
import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from chains.errors import KernelError
from kubeletdnat.cli import kubermatic, parser, sidecar_flags
from kubeletdnat.config import sources
from kubeletdnat.errors import ApiError, InputError
from kubeletdnat.observe import logs

FAILED, BAD_INPUT = 1, 2
_READ_ONLY = ("plan", "status", "doctor")
_NEED_NODES = ("reconcile", "prepare", "plan", "render")
_QUIET = ("plan", "status", "doctor", "render", "fleet")  # their results say it all

log = logging.getLogger(__name__)


def main() -> NoReturn:
    _start(lambda: parser.parse(sys.argv[1:]))


def controller() -> NoReturn:
    """`kubeletdnat-controller`."""
    _start(lambda: kubermatic.parse(sys.argv[1:], os.environ))


def _start(parse: Callable[[], parser.Invocation]) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _run(parse())
        sys.stdout.flush()
    except InputError as error:
        status = _complain(error, BAD_INPUT)
    except (ApiError, KernelError) as error:
        status = _complain(error, FAILED)
    except OSError as error:
        # Otherwise Python fails once more on what is still buffered. A closed pipe is just `| head`.
        with contextlib.suppress(OSError):
            sys.stdout.close()
        status = FAILED if isinstance(error, BrokenPipeError) else _complain(error, FAILED)
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    sys.exit(status)


def _run(invocation: parser.Invocation) -> int:
    command, given = invocation.command, invocation.given
    if command == "run":
        # Before the slow imports: as a container's first process, we would otherwise not hear it at all.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: sys.exit(0))
    elif command in _READ_ONLY and "access_networks" not in given:
        given = sidecar_flags.adopt_sidecar() | given
    config = sources.build(given, os.environ)
    level = logging.ERROR if command in _QUIET else logging.INFO
    logs.set_up(config.log_format, logging.DEBUG if config.log_debug else level)
    _warn_of_unknown_variables()
    if config.role.serves_a_seed and command in _NEED_NODES:
        raise InputError(f"{command} is not for a router, which has status, doctor and cleanup")
    # An init container may lack the settings that only the sidecar was given.
    if command not in ("cleanup", "fleet") and (
        command != "prepare" or config.remote_networks or config.routes
    ):
        config.check()
    # Modules last as long as the process, so the collector is kept from searching them, now and at exit.
    gc.disable()
    name = "router_status" if command == "status" and config.role.serves_a_seed else command
    module = importlib.import_module(f"kubeletdnat.cli.{name}")
    gc.freeze()
    gc.enable()
    return int(module.main(config, invocation.target) if command == "doctor" else module.main(config))


def _warn_of_unknown_variables() -> None:
    log.setLevel(logging.WARNING)  # in a quiet command too
    for name, likely in sources.unknown_variables(os.environ).items():
        advice = f"did you mean {likely}?" if likely else "see --help"
        log.warning("%s is unknown, and is ignored; %s", name, advice, extra={"fields": {"variable": name}})


def _complain(error: Exception, status: int) -> int:
    print(f"kubeletdnat: {logs.printable(str(error))}", file=sys.stderr)
    return status
