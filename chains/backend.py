"""The one interface to netfilter."""

from typing import Protocol

from chains.ruleset import Changes, Difference, Frame, NodeChanges, Nodes, Translations


class Backend(Protocol):
    """Keeps one frame and its translations in the kernel.

    Every write is atomic for the packets. A method that fails raises `KernelError`.
    """

    name: str

    def reframe(self, frame: Frame) -> None:
        """Take another frame with the same chain, interface and families. Call `replace` next."""

    def check(self) -> None:
        """Raise, saying why, unless this backend can work here. Changes nothing."""

    def holds_rules(self) -> bool:
        """Whether the kernel has anything of ours in this backend. Changes nothing."""

    def compare(self, translations: Translations, nodes: Nodes = ()) -> Difference:
        """Read the kernel and say how it differs. Changes nothing."""

    def replace(self, translations: Translations, nodes: Nodes = ()) -> Difference:
        """Read the kernel, write what differs, and say what that was."""

    def update(self, changes: Changes, nodes: NodeChanges | None = None) -> None:
        """Write the changes since the last write, without reading. After a failure, call `replace`."""

    def remove(self) -> bool:
        """Remove all that is ours, and say whether there was any."""

    def watch(self) -> int | None:
        """Start to notice other writers. Gives a descriptor that turns readable on news, if there is one."""

    def touched(self) -> bool:
        """Whether our rules may have changed behind our back since `replace` read them. Cheap."""

    def close(self) -> None:
        """Release descriptors. The rules stay."""
