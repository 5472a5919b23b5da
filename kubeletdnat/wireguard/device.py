"""The mesh's interface: the kernel's WireGuard where there is one, else wireguard-go."""

import contextlib
import errno
import logging
import time
from collections.abc import Callable
from functools import partial

from chains.addresses import Address
from chains.conntrack import Conntrack
from chains.errors import KernelError
from chains.netlink import NetlinkRefusalError
from kubeletdnat.config import Config
from kubeletdnat.host import sockets
from kubeletdnat.host.netlink import Netlink
from kubeletdnat.plan.desired import MeshLink
from kubeletdnat.plan.network import Link
from kubeletdnat.wireguard import keys, wg
from kubeletdnat.wireguard.keys import KeyPair
from kubeletdnat.wireguard.wireguard_go import WireguardGo

# By this alias `cleanup` knows the interface as ours. It is a stored format.
ALIAS = "kubeletdnat"

log = logging.getLogger(__name__)


def find_key(config: Config, netlink: Netlink) -> KeyPair | None:
    """The key that we have already: in the file, else in the interface that we left, under any name."""
    if (path := config.key_path) and (pair := keys.load(path)):
        return pair
    named = netlink.link(config.interface)
    for link in [named] if named and named.alias == ALIAS else _ours(netlink):
        with contextlib.suppress(KernelError):  # its wireguard-go may be dying
            if private := wg.show(link.name).private_key:
                return KeyPair.of(private)
    return None


def ensure_key(config: Config, netlink: Netlink) -> KeyPair:
    pair = find_key(config, netlink) or KeyPair.generate()
    path = config.key_path
    # Read again: another process may have written the file since, and its key then stands.
    return (keys.load(path) or keys.store(path, pair)) if path else pair


def _ours(netlink: Netlink) -> list[Link]:
    return [link for link in netlink.links() if link.alias == ALIAS]


def _source(stream: sockets.Stream, conntrack: Conntrack) -> Address:
    """As the other end sees it."""
    tracked = conntrack.look_up(stream.near, stream.far)
    return (tracked.sent_from if tracked and tracked.dialled == stream.far else stream.near).address


def remove_all(netlink: Netlink) -> list[str]:
    """wireguard-go ends by itself when its interface goes."""
    ours = _ours(netlink)
    for link in ours:
        netlink.delete_link(link)
    return [link.name for link in ours]


class Device:
    def __init__(self, config: Config, netlink: Netlink, pair: KeyPair | None) -> None:
        self._config, self._netlink, self._pair = config, netlink, pair
        self._name = config.interface
        self._helper = WireguardGo(self._name, netlink)
        self._last_seen: dict[str, wg.LivePeer] = {}
        self._may_have_old_links = True

    def faults(self, wanted: MeshLink) -> list[str]:
        """What `mend` would do."""
        link = self._netlink.link(self._name)
        faults = [f"remove {old.name}" for old in self._old_links()]
        return faults + (list(self._repairs(link, wanted)) if link else [f"create {self._name}"])

    def mend(self, wanted: MeshLink) -> list[str]:
        """Make the interface what it should be, and say what that took."""
        done = []
        for old in self._old_links():
            self._retire(old)
            done.append(f"remove {old.name}")
        self._may_have_old_links = False
        if not (link := self._working_link()):
            link = self._create()
            done.append(f"create {self._name}")
        for what, repair in self._repairs(link, wanted).items():
            repair()
            done.append(what)
        return done

    def peers(self) -> dict[str, wg.LivePeer]:
        link = self._netlink.link(self._name)
        if not link:
            return {}
        self._last_seen = self._show(link).peers
        return self._last_seen

    def _old_links(self) -> list[Link]:
        """What an agent with another --vpn-interface left. Looked for once: a host may have many links."""
        ours = _ours(self._netlink) if self._may_have_old_links else []
        return [link for link in ours if link.name != self._name]

    def _retire(self, old: Link) -> None:
        helper = WireguardGo(old.name, self._netlink)
        if old.kind == "tun" and not helper.answers():
            helper.kill()
        else:
            with contextlib.suppress(KernelError):
                self._last_seen |= wg.show(old.name).peers
                wg.release_port(old.name)  # wireguard-go would hold it for a moment after its link has gone
        self._netlink.delete_link(old)

    def _working_link(self) -> Link | None:
        link = self._netlink.link(self._name)
        if link and link.kind == "tun" and link.alias == ALIAS and not self._helper.answers():
            log.warning("wireguard-go does not answer; starting another")
            self._helper.kill()
            with contextlib.suppress(KernelError):  # one that we could not end still holds the link
                self._helper.start(carries_pods=self._config.role.has_node)
                return self._netlink.link(self._name)
            self._netlink.delete_link(link)
            return None
        return link

    def _repairs(self, link: Link, wanted: MeshLink) -> dict[str, Callable[[], None]]:
        netlink, port, pair = self._netlink, self._config.listen_port, self._pair
        device = self._show(link)
        repairs: dict[str, Callable[[], None]] = {}
        if link.alias != ALIAS:
            repairs[f"mark {link.name} as ours"] = partial(netlink.set_link, link, ifalias=ALIAS)
        if link.mtu != (mtu := wanted.mtu):
            repairs[f"set MTU {mtu}"] = partial(netlink.set_link, link, mtu=mtu)
        if not link.is_up:
            repairs[f"bring {link.name} up"] = partial(netlink.set_link, link, state="up")
        # Once it is up, or a port that is in use would fail without a word.
        if pair and (not self._has_our_key(device) or device.port != port):
            repairs[f"set our key and port {port}"] = partial(self._set_identity, pair)
        present = netlink.addresses(link)
        # New before old: an interface that loses its last IPv4 address loses its routes.
        for address in set(wanted.addresses) - present:
            repairs[f"add address {address}"] = partial(netlink.add_address, link, address)
        for address in present - set(wanted.addresses):
            repairs[f"remove address {address}"] = partial(self._give_up, link, address)
        return repairs

    def _give_up(self, link: Link, address: Address) -> None:
        """Most of its streams are masqueraded, and conntrack knows which only until the address goes."""
        with contextlib.closing(Conntrack()) as conntrack:
            sockets.reset(each for each in sockets.streams() if _source(each, conntrack) == address)
        self._netlink.delete_address(link, address)

    def _show(self, link: Link) -> wg.Dump:
        """Refuses an interface that is not ours, so that no step takes its peers for strangers."""
        if link.kind not in ("wireguard", "tun"):
            raise KernelError(f"{link.name} exists and is not WireGuard; choose another --vpn-interface")
        device = wg.show(link.name)
        if link.alias != ALIAS and device.private_key and not self._has_our_key(device):
            raise KernelError(
                f"{link.name} is somebody else's WireGuard interface; choose another --vpn-interface"
            )
        return device

    def _has_our_key(self, device: wg.Dump) -> bool:
        """The kernel hands back a private key clamped, so compare the public ones."""
        return self._pair is not None and device.public_key == self._pair.public

    def _set_identity(self, pair: KeyPair) -> None:
        port = self._config.listen_port
        wg.set_identity(self._name, pair.private, port)
        device, now = wg.show(self._name), time.time()
        if device.port != port:  # wireguard-go binds in the background
            raise KernelError(f"{self._name} cannot listen on UDP port {port}; is it already in use?")
        # A new interface does not know where the peers behind NAT are, and they may not call for minutes.
        wg.set_peers(
            self._name,
            (
                wg.Setting(key, frozenset(), peer.endpoint)
                for key, peer in self._last_seen.items()
                if key not in device.peers and wg.handshake_state(peer, now) == "fresh"
            ),
        )

    def _create_for_helper(self) -> None:
        self._helper.make_link(ALIAS)
        try:
            self._helper.start(carries_pods=self._config.role.has_node)
        except Exception:
            if (link := self._netlink.link(self._name)) and link.alias == ALIAS:
                self._netlink.delete_link(link)
            raise

    def _create(self) -> Link:
        try:
            self._netlink.add_link(self._name, "wireguard")
        except NetlinkRefusalError as refusal:
            if refusal.code != errno.EOPNOTSUPP:
                raise
            self._create_for_helper()
        if not (link := self._netlink.link(self._name)):
            raise KernelError(f"{self._name} went away as soon as it was made")
        implementation = "kernel" if link.kind == "wireguard" else "wireguard-go"
        log.info("made the interface", extra={"fields": {"interface": link.name, "by": implementation}})
        return link
