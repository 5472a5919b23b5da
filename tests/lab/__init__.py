"""Real Kubernetes components and real packets, in throw-away namespaces. See README.md."""

from .addresses import ACCESS_V4, ACCESS_V6, KUBELET_PORT, access_address
from .apiserver import ApiServer
from .client import ApiError
from .cluster import Cluster
from .host import Host
from .kubelet import Kubelet, why_no_kubelet
from .kubermatic import Kubermatic
from .lab import Lab
from .links import Switch, link
from .listeners import Answer, Listeners, Stream
from .netfilter import BACKENDS, LAYOUTS
from .nodes import node
from .old_gateway import OldGateway
from .openvpn import OpenVpn
from .pki import Authority, Identity
from .pods import Pod
from .process import Process
from .product import Metrics, Sidecar
from .programs import LabError, find
from .rbac import READ_NODES
from .topology import Topology
from .tunnel import Tunnel
from .waiting import consistently, eventually

__all__ = [
    "ACCESS_V4",
    "ACCESS_V6",
    "BACKENDS",
    "KUBELET_PORT",
    "LAYOUTS",
    "READ_NODES",
    "Answer",
    "ApiError",
    "ApiServer",
    "Authority",
    "Cluster",
    "Host",
    "Identity",
    "Kubelet",
    "Kubermatic",
    "Lab",
    "LabError",
    "Listeners",
    "Metrics",
    "OldGateway",
    "OpenVpn",
    "Pod",
    "Process",
    "Sidecar",
    "Stream",
    "Switch",
    "Topology",
    "Tunnel",
    "access_address",
    "consistently",
    "eventually",
    "find",
    "link",
    "node",
    "why_no_kubelet",
]
