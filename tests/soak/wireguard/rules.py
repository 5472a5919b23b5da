"""Rules of the soak's own, each for the length of a block."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tests.lab import Host
from tests.lab.mesh import Machine


@contextmanager
def rule(host: Host, kind: str, hook: str, priority: int, text: str) -> Iterator[None]:
    """A host can have one at each hook, in the table `lab_HOOK`."""
    chain = f"chain only {{ type {kind} hook {hook} priority {priority}; {text}; }}"
    host.nft(f"table inet lab_{hook} {{ {chain}; }}\n")
    try:
        yield
    finally:
        host.nft(f"delete table inet lab_{hook}\n")


@contextmanager
def dropping(machines: list[Machine], interface: str, protocol: str) -> Iterator[None]:
    """In both directions, and in silence."""
    with ExitStack() as rules:
        for machine in machines:
            for hook, side in (("input", "iifname"), ("output", "oifname")):
                text = f'{side} "{interface}" meta l4proto {protocol} drop'
                rules.enter_context(rule(machine.host, "filter", hook, 0, text))
        yield
