"""A sweep of the conntrack table pauses, and the plan moves on meanwhile."""

import time
from ipaddress import ip_address, ip_network

from chains.addresses import Destination
from chains.conntrack import Connection, Conntrack
from kubeletdnat.cluster.node import Node, NodeAddress
from kubeletdnat.config import Config
from kubeletdnat.plan.observations import Observations
from kubeletdnat.plan.planner import Planner
from kubeletdnat.sync.conntrack import Sweeper
from kubeletdnat.sync.outcomes import Scope


def test_a_paused_sweep_spares_a_connect_to_a_node_that_came_meanwhile(monkeypatch):
    def connect(*addresses):
        return Connection(*(Destination(ip_address(each), 10250) for each in (*addresses, "192.0.2.1")))

    def slow_sweep(_self, _family, is_stale, _suspects):
        time.sleep(0.03)
        yield 0
        verdicts.extend(map(is_stale, [connect("10.1.0.5", "10.254.0.5"), connect("10.1.0.6", "10.254.0.6")]))

    monkeypatch.setattr(Conntrack, "sweep", slow_sweep)
    config, verdicts = Config(access_networks=(ip_network("10.254.0.0/16"),)), []
    planner, sweeper = Planner(config), Sweeper(config.access_networks)
    sweeper.sweep(planner.update(Observations()), Scope.KERNEL)
    node = Node("a", "", True, (NodeAddress("InternalIP", "10.1.0.5"),))
    sweeper.sweep(planner.update(Observations().add(Node, {"a": node})), Scope.CHANGES)
    assert verdicts == [False, True]
