"""What follows for a replica when a gateway has other settings."""

from chains.addresses import Address, Network, is_within, overlap
from chains.ruleset import Remap, remap_address
from kubeletdnat.config import Config, remote, shared

_LONGEST_VALUE = 200


class Disagreement:
    def __init__(self, ours: Config, settings: str) -> None:
        theirs = shared.parse(settings)
        # All versions share the default transit networks, so those are safe with any gateway.
        remaps = theirs.remote_networks if theirs else tuple(filter(remote.is_default, ours.remote_networks))
        self._back = [Remap(to, network) for network, to in remaps]
        # What we send into the tunnel, and it would take for something else.
        self.misread = _misread(ours, theirs)
        # Our remote networks that it does not carry whole. It may have more than we do.
        transits = [each.network for each in self._back]
        self.lost = [
            each
            for each in ours.remote_networks
            if each.to in self.misread or not is_within(each.to, transits)
        ]
        # Its flags, unless they cannot tell us its table: we do not know the Nodes' labels.
        is_computable = theirs and theirs.shared_flags["--selector"] == ours.shared_flags["--selector"]
        self.config = theirs if is_computable else None
        self.differences = (
            self._compare(ours, theirs) if theirs else ("the gateway's settings cannot be read",)
        )

    def maps_back(self, transit: Address, address: Address) -> bool:
        if any(transit in network for network in self.misread):
            return False
        return remap_address(transit, self._back) == address

    def _compare(self, ours: Config, theirs: Config) -> tuple[str, ...]:
        here, there = dict(ours.shared_flags), theirs.shared_flags
        if not (self.misread or self.lost):
            del here["--remote-network"]
        return tuple(
            f"{flag} is {_shown(value)} here, and {_shown(there[flag])} at the gateway"
            for flag, value in here.items()
            if value != there[flag]
        )


def _misread(ours: Config, theirs: Config | None) -> frozenset[Network]:
    if not theirs:
        return frozenset(each.to for each in ours.remote_networks if not remote.is_default(each))
    sent = (*ours.remote_networks, *(Remap(network, network) for network in ours.routed_networks))
    return frozenset(
        remap.to
        for remap in sent
        if any(remote.disagree(remap, other) for other in theirs.remote_networks)
        or any(overlap(remap.to, network) for network in {*theirs.access_networks} - {*ours.access_networks})
    )


def _shown(value: str) -> str:
    return value[:_LONGEST_VALUE] + "..." if len(value) > _LONGEST_VALUE else value or "unset"
