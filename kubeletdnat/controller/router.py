"""A router's threads. Its plan, round and loop are those of every role."""

from collections.abc import Callable
from functools import partial

from kubeletdnat.cluster.pods import PODS
from kubeletdnat.config import Config
from kubeletdnat.controller.inbox import Inbox
from kubeletdnat.controller.sources import Sources
from kubeletdnat.observe import server
from kubeletdnat.observe.health import Health
from kubeletdnat.plan.seed import CalledInIPv6, Seed, Sidecar
from kubeletdnat.router.inquiry import Inquiry
from kubeletdnat.router.listener import Listener

Loops = dict[str, Callable[[], None]]  # by name


class Router:
    def __init__(
        self, config: Config, seed: Callable[[], Seed], sources: Sources, inbox: Inbox, health: Health
    ) -> None:
        self._port, self._sources, self._health = config.listen_port, sources, health
        self._inquiry = Inquiry(partial(inbox.put, Sidecar))
        on_ipv6 = partial(inbox.put, CalledInIPv6, {"": CalledInIPv6()})
        self._listener = Listener(self._port, seed, self._inquiry.doubt, on_ipv6)
        self.results = self._listener.results

    def loops(self) -> Loops:
        return {
            "pods": self._sources.watch("pods", PODS, self._inquiry.hear).run,
            "inquiry": partial(self._inquiry.run, self._health.pulse("inquiry")),
        }

    def servers(self) -> Loops:
        """Once we have the keys and our rules. Some balancers check a UDP port by TCP to the same number."""
        checks = server.listen("", self._port, "--listen-port")
        return {
            "handshakes": partial(self._listener.run, self._health.pulse("handshakes")),
            "checks": partial(server.serve, checks, {"/readyz": self._health.readyz}),
        }
