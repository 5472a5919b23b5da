"""The whole path, with every part real."""

from .apiserver import ApiServer
from .kubelet import Kubelet, why_no_kubelet
from .lab import Lab
from .openvpn import OpenVpn
from .programs import LabError
from .topology import Topology
from .tunnel import Tunnel


class Cluster:
    """An API server in the control-plane pod, and behind the gateway a kubelet that runs the pod `hello`.

    Nothing translates yet, so the API server cannot reach the kubelet.
    """

    def __init__(self, lab: Lab, address: str = "10.1.1.11", *, tunnel: type[Tunnel] = OpenVpn) -> None:
        if reason := why_no_kubelet():
            raise LabError(reason)
        self.topology = Topology(lab, tunnel=tunnel)
        self.control_plane = self.topology.control_plane
        self.gateway = self.topology.gateway
        self.api = ApiServer(self.control_plane)
        self.topology.join(self.api)
        self.worker = self.topology.add_machine("worker", address)
        self.kubelet = Kubelet(lab, self.worker, self.api, "worker", address)
        self.pod = self.kubelet.run_pod("hello")
