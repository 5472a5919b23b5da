"""The image, run by a real kubelet from the shipped manifests with only their values changed."""

import json
import re
import tarfile
from contextlib import ExitStack

import pytest

from tests.lab import ACCESS_V4, Lab, busybox, consistently, eventually, manifests
from tests.lab.accounts import LEASES
from tests.lab.image import IMAGE
from tests.lab.mesh import KEY
from tests.lab.single_node import ETCD_FOR_PODS, NODE, NODE_ADDRESS, SERVICE_ADDRESS, SingleNode

pytestmark = [pytest.mark.kubelet, pytest.mark.online, pytest.mark.timeout(1200)]

SEED, OURS = "hosted-cluster", manifests.NAMESPACE
NETWORK = {"KUBELETDNAT_NODE_ACCESS_NETWORK": ACCESS_V4}
# The pod's API server shares the lab's etcd, so the one kubelet is both the seed's and the hosted cluster's.
API_VALUES = {"ETCD_SERVERS": ETCD_FOR_PODS, "SERVICE_CIDR": "10.96.0.0/24"}
POD_ADDRESSES = [f"10.244.0.{host}" for host in range(2, 40)]


@pytest.fixture(scope="module")
def cluster(images):
    with Lab() as lab:
        cluster = SingleNode(lab)
        cluster.kubelet.import_image(images.product, "localhost/openvpn:lab")
        cluster.kubelet.import_image(images.api_server)
        api = cluster.api
        kubeconfig = api.kubeconfig_for(api.authority.issue("kubeletdnat"))
        for namespace in (SEED, "default"):
            cluster.add_secret(namespace, "kubeletdnat-kubeconfig", {"kubeconfig": kubeconfig})
        cluster.add_secret(
            SEED, "apiserver-pki", api.authority.api_server_files(["127.0.0.1", *POD_ADDRESSES])
        )
        cluster.apply(manifests.MANIFESTS / "bases/rbac")
        yield cluster


@pytest.fixture
def deploy(cluster):
    """Applies a kustomization for the length of the test."""
    with ExitStack() as cleanup:

        def deploy(kustomization):
            cleanup.callback(cluster.remove, kustomization)
            cluster.apply(kustomization)

        yield deploy


def start_vpn_server(cluster, directory):
    """It passes packets from client to client itself, so the machine needs no route for them."""
    authority = cluster.api.authority
    directory.mkdir()
    (directory / "gateway").write_text("iroute 10.254.0.0 255.255.0.0\n")
    for namespace, name in ((SEED, "control-plane"), (OURS, "gateway")):
        own = authority.issue(name)
        config = f"client\nremote {SERVICE_ADDRESS}\ndisable-dco\nca ca.crt\ncert own.crt\nkey own.key\n"
        files = {"ca.crt": authority.certificate, "own.crt": own.certificate, "own.key": own.key}
        cluster.add_secret(namespace, "vpn-client", files | {"client.conf": config})
    own = authority.issue("vpn-server")
    options = f"""
        --dev tun9 --disable-dco --topology subnet --server 10.8.0.0 255.255.255.0 --dh none
        --local {SERVICE_ADDRESS} --keepalive 10 120 --client-to-client --client-config-dir {directory}
        --ca {authority.certificate} --cert {own.certificate} --key {own.key}
    """
    cluster.host.spawn("openvpn", *options.split()).wait_for_output("Initialization Sequence Completed")


def cut_off_from_the_kubelet(cluster, pod):
    """As in life, the control plane has no way to the node but the tunnel."""
    chain = "ip lab_etcd direct"
    cluster.host.nft(
        f"add chain {chain} {{ type filter hook input priority 0; }}\n"
        f"add rule {chain} ip saddr {pod['status']['podIP']} tcp dport 10250 reject with tcp reset\n"
    )


def exec_through(cluster, control_plane, pod):
    """What `kubectl exec` prints when it goes by the API server in the control plane's pod."""
    server = f"--server=https://{control_plane['status']['podIP']}:6443"
    command = [server, "--container=kubeletdnat", "--", "echo", "hello"]
    result = cluster.kubectl(pod, "exec", *command, check=False)
    return result.stdout.strip() or result.stderr


def doctor(cluster, pod):
    """The role, and the first broken step or else `connect`."""
    report = json.loads(cluster.exec(pod, "kubeletdnat", "doctor", "-o", "json", check=False).stdout)
    step = next(step for step in report["steps"] if step["state"] == "broken" or step["step"] == "connect")
    return report["role"], step["step"], step["state"] if step["state"] == "ok" else step["detail"]


def assert_is_confined(cluster, pod):
    status = cluster.exec(pod, "cat", "/proc/1/status", "/proc/1/mounts").stdout
    assert re.search(r"CapBnd:\s+0+1000\n", status)  # NET_ADMIN alone
    assert re.search(r"NoNewPrivs:\s+1\nSeccomp:\s+2\n", status)
    assert re.search(r"^\S+ / \S+ ro,", status, re.MULTILINE)


def workload(kind, label, container, **more):
    pod = {"containers": [container], "terminationGracePeriodSeconds": 0, **more}
    spec = {"template": {"metadata": {"labels": {"app": "own"}}, "spec": pod}}
    return {
        "apiVersion": "batch/v1" if kind == "Job" else "apps/v1",
        "kind": kind,
        "metadata": {"name": "own", "labels": {f"kubeletdnat.io/{label}": "true"}},
        "spec": spec if kind == "Job" else spec | {"selector": {"matchLabels": {"app": "own"}}},
    }


def test_the_image_has_the_tools_and_bytecode_and_no_setuid_file_and_nothing_of_the_build(images):
    with tarfile.open(images.product) as archive:
        (manifest,) = json.load(archive.extractfile("manifest.json"))
        layers = [tarfile.open(fileobj=archive.extractfile(name)) for name in manifest["Layers"]]  # noqa: SIM115
        entries = {entry.name: entry for layer in layers for entry in layer}
    sizes = {name: entry.size for name, entry in entries.items()}
    assert [name for name, entry in entries.items() if entry.isfile() and entry.mode & 0o6000] == []
    files = set(sizes)
    programs = {name.rpartition("/")[2] for name in files if re.search(r"bin/[^/]+$", name)}
    assert {"usr/local/bin/kubeletdnat", "usr/local/bin/kubeletdnat-controller"} <= files
    assert {"ip6tables-legacy-restore", "ip6tables-nft-restore", "wg", "wireguard-go", "openvpn"} <= programs
    assert not {"cc", "gcc", "make", "pip", "pip3", "git"} & programs
    assert not [name for name in files if re.search(r"-packages/(pip|setuptools)/|^src/", name)]
    assert not sizes.get("etc/pip.conf")  # buildah leaves the empty file that it mounted on

    sources = [name for name in files if re.fullmatch(r"(opt/kubeletdnat|usr)/lib/python3\.11/.*\.py", name)]
    assert any(name.endswith("kubeletdnat/sync/round.py") for name in sources)
    compiled = {
        re.sub(r"__pycache__/(.*)\.cpython-311\.pyc$", r"\1.py", name) for name in files if ".pyc" in name
    }
    assert set(sources) <= compiled


def test_kubectl_exec_crosses_the_vpn_between_the_example_pod_and_the_gateway(cluster, deploy, tmp_path):
    start_vpn_server(cluster, tmp_path / "clients")
    deploy(manifests.edited(tmp_path / "seed", "vpn/control-plane", API_VALUES))
    control_plane = cluster.pod(SEED, "apiserver")
    cut_off_from_the_kubelet(cluster, control_plane)
    assert_is_confined(cluster, control_plane)

    deploy(manifests.edited(tmp_path / "hosted", "vpn/cluster", {}))
    gateway = cluster.pod(OURS, "kubeletdnat-gateway")
    assert_is_confined(cluster, gateway)

    eventually(lambda: doctor(cluster, control_plane), 90, equals=("control-plane", "connect", "ok"))
    assert doctor(cluster, gateway) == ("gateway", "connect", "ok")
    assert "10.254.1.11" in cluster.exec(control_plane, "kubeletdnat", "status").stdout
    assert exec_through(cluster, control_plane, gateway) == "hello"


def test_kubectl_exec_crosses_the_mesh_between_the_example_pod_and_the_daemon_set(cluster, deploy, tmp_path):
    # As an allocator would. Without one, the manifests' --cluster-cidr is a fault that doctor names.
    cluster.api.patch_node(NODE, {"spec": {"podCIDR": "172.25.0.0/24"}})
    deploy(manifests.edited(tmp_path / "hosted", "mesh/cluster", {}))
    deploy(manifests.edited(tmp_path / "seed", "mesh/control-plane", API_VALUES))
    agent, control_plane = cluster.pod(OURS, "kubeletdnat-node"), cluster.pod(SEED, "apiserver")
    cut_off_from_the_kubelet(cluster, control_plane)
    assert_is_confined(cluster, agent)

    eventually(lambda: doctor(cluster, control_plane), 90, equals=("control-plane", "connect", "ok"))
    assert doctor(cluster, agent) == ("node", "connect", "ok")
    assert exec_through(cluster, control_plane, agent) == "hello"

    key = cluster.kubelet.host.file("/var/lib/kubeletdnat/wireguard.key").read_text()
    published = cluster.api.get_node(NODE)["metadata"]["annotations"]["kubeletdnat.io/public-key"]
    assert cluster.host.run("wg", "pubkey", input=key).stdout.strip() == published
    assert f"{NODE_ADDRESS}:7839" in cluster.host.run("ss", "--listening", "--tcp", "--numeric").stdout
    # The controller-manager checks the policy's expressions against the Node's schema.
    policy = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies/kubeletdnat-node"
    assert eventually(lambda: cluster.api.request("GET", policy).get("status"), 60)["typeChecking"] == {}


def test_kubectl_exec_crosses_the_wireguard_gateways_and_outlives_their_pods(cluster, deploy, tmp_path):
    cluster.api.patch_node(NODE, {"metadata": {"annotations": {KEY: None}}})  # of an earlier test's agent
    # No kube-proxy runs here, so the gateways call one replica at its own address.
    seed = manifests.edited(
        tmp_path / "seed",
        "gateways/control-plane",
        API_VALUES | {"KUBELETDNAT_ENDPOINT": "auto"},
        ["wireguard-go"],
    )
    (values := seed / "kustomization.yaml").write_text(values.read_text().replace("count: 3", "count: 1"))
    deploy(manifests.edited(tmp_path / "hosted", "gateways/cluster", {}, ["wireguard-go"]))
    deploy(seed)
    name = "kubeletdnat-wireguard-gateway"
    gateway, control_plane = cluster.pod(OURS, name), cluster.pod(SEED, "apiserver")
    cut_off_from_the_kubelet(cluster, control_plane)
    assert_is_confined(cluster, gateway)

    def holders(kind="gateway"):
        found = cluster.api.request("GET", f"{LEASES}?labelSelector=kubeletdnat.io/{kind}")["items"]
        return {lease["spec"]["holderIdentity"] for lease in found}

    eventually(lambda: len(holders()), 90, equals=2)
    assert exec_through(cluster, control_plane, control_plane) == "hello"
    old = holders()
    cluster.api.kubectl("delete", "pods", f"--namespace={OURS}", *old, timeout=120)
    assert not old & holders()
    cluster.pod(OURS, name)
    assert exec_through(cluster, control_plane, control_plane) == "hello"
    policy = f"/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies/{name}"
    assert eventually(lambda: cluster.api.request("GET", policy).get("status"), 60)["typeChecking"] == {}

    cluster.api.kubectl("delete", "pods", "--all", f"--namespace={SEED}", "--wait=false")
    consistently(lambda: control_plane["metadata"]["name"] in holders("member"), 3)  # while it drains


@pytest.mark.parametrize(("variant", "more"), [("nft", []), ("legacy", ["iptables-legacy"])])
def test_the_sidecar_component_programs_a_users_pod_and_not_even_its_first_call_enters_the_seed(
    cluster, deploy, tmp_path, variant, more
):
    # The log has no order between its two streams.
    dial = f"nc -w 2 {NODE_ADDRESS} 10250 -e true 2>/dev/null && echo seed || echo elsewhere"
    container = {"name": "own", "image": busybox.IMAGE, "command": ["sh", "-c", f"{dial}; sleep 600"]}
    earlier = container | {"name": "earlier", "command": ["sh", "-c", dial]}
    own = workload("Deployment", "run", container, initContainers=[earlier])
    values = NETWORK | {
        "KUBELETDNAT_BACKEND": f"iptables-{variant}",
        "KUBELETDNAT_REMOTE_NETWORK": "10.1.0.0/16",
    }
    deploy(manifests.with_workload(tmp_path, own, values, "sidecar", *more))
    pod = cluster.pod("default", "own")
    assert "--to-destination 10.254.1.11:10250" in cluster.exec(pod, f"iptables-{variant}-save").stdout
    for name, answer in (("earlier", "seed"), ("own", "elsewhere")):
        said = eventually(lambda: cluster.kubectl(pod, "logs", f"--container={name}").stdout)  # noqa: B023
        assert said.splitlines()[-1] == answer


def test_the_init_container_programs_a_job_before_it_starts(cluster, deploy, tmp_path):
    reader = {"name": "own", "image": IMAGE, "command": ["nft", "list", "ruleset"]}
    reader["securityContext"] = {"capabilities": {"add": ["NET_ADMIN"]}}
    deploy(
        manifests.with_workload(
            tmp_path, workload("Job", "init", reader, restartPolicy="Never"), NETWORK, "init"
        )
    )
    pod = cluster.pod("default", "own", "Succeeded")
    assert "10.254.1.11" in cluster.kubectl(pod, "logs", "--container=own").stdout
