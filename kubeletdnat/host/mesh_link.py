"""The mesh's interface: the kernel's WireGuard where there is one, else wireguard-go."""

import contextlib
import errno
import fcntl
import logging
import os
import subprocess
import time
from collections.abc import Callable
from functools import partial

from chains.addresses import Address
from chains.errors import KernelError, UnavailableError
from chains.process import Output, find_tool
from kubeletdnat.config import NODE, Config
from kubeletdnat.host import keys, wg
from kubeletdnat.host.keys import KeyPair
from kubeletdnat.host.netlink import Link, Netlink, NetlinkRefusalError

# By this alias `cleanup` knows the interface as ours. It is a stored format.
ALIAS = "kubeletdnat"
_OVERHEAD = 80
_USUAL_MTU, _LEAST_IPV6_MTU = 1420, 1280
_START_SECONDS = 15.0

log = logging.getLogger(__name__)


def find_key(config: Config, netlink: Netlink) -> KeyPair | None:
    """The key that we have already: in the file, else in the interface that we left."""
    if (path := _key_file(config)) and (pair := keys.load(path)):
        return pair
    if (link := netlink.link(config.interface)) and link.alias == ALIAS:
        with contextlib.suppress(KernelError):  # its wireguard-go may be dying
            if private := wg.show(link.name).private_key:
                return KeyPair.of(private)
    return None


def ensure_key(config: Config, netlink: Netlink) -> KeyPair:
    pair = find_key(config, netlink) or KeyPair.generate()
    path = _key_file(config)
    return keys.store(path, pair) if path and not os.path.exists(path) else pair


def _key_file(config: Config) -> str | None:
    return config.key_file or (keys.NODE_KEY_FILE if config.role == NODE else None)


def remove_all(netlink: Netlink) -> list[str]:
    """wireguard-go ends by itself when its interface goes."""
    ours = [link for link in netlink.links() if link.alias == ALIAS]
    for link in ours:
        netlink.delete_link(link)
    return [link.name for link in ours]


class MeshLink:
    def __init__(self, config: Config, netlink: Netlink, pair: KeyPair | None) -> None:
        self._config, self._netlink, self._pair = config, netlink, pair
        self._name = config.interface
        self._helper: subprocess.Popen[bytes] | None = None

    def faults(self, addresses: tuple[Address, ...]) -> list[str]:
        """What `mend` would do."""
        link = self._netlink.link(self._name)
        return list(self._remedies(link, addresses)) if link else [f"create {self._name}"]

    def mend(self, addresses: tuple[Address, ...]) -> list[str]:
        """Make the interface what it should be, and say what that took."""
        done = []
        if not (link := self._netlink.link(self._name)):
            link = self._create()
            done.append(f"create {self._name}")
        for what, remedy in self._remedies(link, addresses).items():
            remedy()
            done.append(what)
        return done

    def peers(self) -> dict[str, wg.LivePeer]:
        link = self._netlink.link(self._name)
        return self._show(link).peers if link else {}

    def _remedies(self, link: Link, addresses: tuple[Address, ...]) -> dict[str, Callable[[], None]]:
        netlink, port, pair = self._netlink, self._config.listen_port, self._pair
        device = self._show(link)
        # The kernel hands back a private key clamped, so compare the public ones.
        has_our_key = pair is not None and device.public_key == pair.public
        if link.alias != ALIAS and device.private_key and not has_our_key:
            raise KernelError(
                f"{link.name} is somebody else's WireGuard interface; choose another --vpn-interface"
            )
        remedies: dict[str, Callable[[], None]] = {}
        if link.alias != ALIAS:
            remedies[f"mark {link.name} as ours"] = partial(netlink.set_link, link, ifalias=ALIAS)
        if pair and (not has_our_key or device.port != port):
            remedies[f"set our key and port {port}"] = partial(wg.set_identity, link.name, pair.private, port)
        if link.mtu != (mtu := self._mtu(link)):
            remedies[f"set MTU {mtu}"] = partial(netlink.set_link, link, mtu=mtu)
        if not link.is_up:
            remedies[f"bring {link.name} up"] = partial(netlink.set_link, link, state="up")
        present = netlink.addresses(link)
        # New before old: an interface that loses its last IPv4 address loses its routes.
        for address in set(addresses) - present:
            remedies[f"add address {address}"] = partial(netlink.add_address, link, address)
        for address in present - set(addresses):
            remedies[f"remove address {address}"] = partial(netlink.delete_address, link, address)
        return remedies

    def _show(self, link: Link) -> wg.Device:
        if link.kind not in ("wireguard", "tun"):
            raise KernelError(f"{link.name} exists and is not WireGuard; choose another --vpn-interface")
        try:
            return wg.show(link.name)
        except KernelError:
            self._end_helper()  # it hangs; its interface goes with it, and the next try starts another
            raise

    def _mtu(self, link: Link) -> int:
        if self._config.mtu:
            return self._config.mtu
        route = self._netlink.default_route()
        underlay = self._netlink.link(route.link) if route and route.link not in (None, link.number) else None
        # Jumbo frames would have to be on every path, and we see only our first hop.
        mtu = min(_USUAL_MTU, underlay.mtu - _OVERHEAD) if underlay else _USUAL_MTU
        return max(mtu, _LEAST_IPV6_MTU) if 6 in self._config.families else mtu

    def _create(self) -> Link:
        self._end_helper()
        try:
            self._netlink.add_link(self._name, "wireguard")
        except NetlinkRefusalError as refusal:
            if refusal.code != errno.EOPNOTSUPP:
                raise
            self._start_helper()
        if not (link := self._netlink.link(self._name)):
            raise KernelError(f"{self._name} went away as soon as it was made")
        implementation = "kernel" if link.kind == "wireguard" else "wireguard-go"
        log.info("made the mesh interface", extra={"fields": {"interface": link.name, "by": implementation}})
        return link

    def _start_helper(self) -> None:
        """It outlives us on purpose, so that traffic flows while we restart."""
        if not (tool := find_tool("wireguard-go")):
            raise UnavailableError("the kernel has no WireGuard, and wireguard-go is not installed")
        with open(
            os.memfd_create("wireguard-go", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "w+b"
        ) as complaints:
            self._helper = helper = subprocess.Popen(
                [tool, "--foreground", self._name],
                stdin=subprocess.DEVNULL,
                stdout=complaints,
                stderr=complaints,
                start_new_session=True,
                env={"WG_PROCESS_FOREGROUND": "1", "LOG_LEVEL": "error"},
            )
            deadline = time.monotonic() + _START_SECONDS
            while helper.poll() is None and time.monotonic() < deadline:
                time.sleep(0.02)
                if self._helper_answers():
                    complaints.truncate(0)
                    fcntl.fcntl(complaints, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW)  # nobody reads on
                    return
            self._end_helper()
            complaints.seek(0)
            output = Output(helper.returncode, "", complaints.read().decode(errors="replace"))
        raise KernelError(
            f"wireguard-go did not start: {output.complaint()} (it needs /dev/net/tun and a writable /run)"
        )

    def _helper_answers(self) -> bool:
        """Its socket is named for the interface alone, so one that has a key is another namespace's."""
        try:
            return bool(self._netlink.link(self._name)) and not wg.show(self._name).private_key
        except UnavailableError:
            raise
        except KernelError:
            return False

    def _end_helper(self) -> None:
        if self._helper:
            self._helper.kill()
            self._helper.wait()
            self._helper = None
