"""`kubeletdnat cleanup`. The key file stays: it is the node's identity."""

import dataclasses

from chains import choice
from chains.lock import WriterLock
from kubeletdnat.config import Config
from kubeletdnat.doctor.findings import count
from kubeletdnat.host import mesh_link, routes
from kubeletdnat.host.netlink import Netlink
from kubeletdnat.host.privileges import require_net_admin
from kubeletdnat.plan import roles


def main(config: Config) -> int:
    require_net_admin()
    frame = dataclasses.replace(roles.frame(config), families=config.families or (4,))
    netlink = Netlink()
    with WriterLock():
        # Rules before routes: without its guard, a translated packet would leave by the default route.
        removed = [f"rules from {name}" for name in choice.remove_from(choice.every_backend(frame, 0))]
        if route_count := routes.remove_all(netlink):
            removed.append(count(route_count, "route"))
        removed += [f"interface {name}" for name in mesh_link.remove_all(netlink)]
    print(f"removed {', '.join(removed)}" if removed else "nothing to remove")
    return 0
