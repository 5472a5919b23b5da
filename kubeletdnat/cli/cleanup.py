"""`kubeletdnat cleanup`."""

from kubeletdnat.cluster.snapshot import connect
from kubeletdnat.config import Config
from kubeletdnat.doctor.findings import count
from kubeletdnat.host.privileges import has_net_admin
from kubeletdnat.install import installer
from kubeletdnat.sync.cleanup import remove_all
from kubeletdnat.wireguard import announce, keys


def main(config: Config) -> int:
    if config.purge and config.gateway_image:
        # From any machine: the sidecar's pod has gone, and its rules with it.
        print(f"removed {count(installer.remove(connect(config), config), 'object')} from the hosted cluster")
        if not has_net_admin():
            return 0
    links, backends, routes = remove_all(config)
    removed = [f"interface {name}" for name in links] + [f"rules from {name}" for name in backends]
    removed += [count(routes, "route")] if routes else []
    print(f"removed {', '.join(removed)}" if removed else "nothing to remove")
    if config.purge:
        _purge(config)
    elif config.gateway_image:
        print("the installed gateways stay; --purge removes them")
    return 0


def _purge(config: Config) -> None:
    """The key goes last, so that after a failure an agent can return as the one that its Node announces."""
    if config.own_node:
        announce.withdraw(connect(config), config.own_node)
        print(f"Node {config.own_node} announces no agent")
    if config.key_path and keys.delete(config.key_path):
        print(f"deleted {config.key_path}")
