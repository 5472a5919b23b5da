"""`kubeletdnat run`."""

import contextlib
import logging
import os
import signal
from typing import NoReturn

from kubeletdnat.config import Config
from kubeletdnat.controller.loop import Controller
from kubeletdnat.controller.threads import ThreadDiedError
from kubeletdnat.errors import InputError

log = logging.getLogger(__name__)


def main(config: Config) -> NoReturn:
    if config.nodes_file is not None:
        raise InputError("run follows the API server and takes no --nodes; use reconcile for a file")
    controller = Controller(config)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: controller.stop())
    status = 1
    try:
        with contextlib.suppress(SystemExit):
            controller.run()
        log.info("stopping; the rules stay")
        status = 0
        with contextlib.suppress(SystemExit):  # another signal ends the wait
            controller.leave()
    except ThreadDiedError as error:
        log.error("stopping; the rules stay", extra={"fields": {"error": str(error)}})
    except Exception:
        log.exception("stopping; the rules stay")
    # At once: the other threads may be deep in a read, and there is nothing to save.
    os._exit(status)
