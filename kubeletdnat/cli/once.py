"""Setting up the one round of a command that runs once."""

from kubeletdnat.cluster.snapshot import Snapshot
from kubeletdnat.config import Config
from kubeletdnat.host import mesh_link
from kubeletdnat.host.netlink import Netlink
from kubeletdnat.host.privileges import require_net_admin
from kubeletdnat.sync import Sync


def prepare(config: Config, snapshot: Snapshot) -> Sync:
    """Changes nothing."""
    require_net_admin()
    netlink = Netlink()
    sync = Sync(config, netlink, mesh_link.find_key(config, netlink) if config.wireguard else None)
    sync.protect(snapshot.api)
    sync.learn(snapshot.nodes, snapshot.members)
    return sync
