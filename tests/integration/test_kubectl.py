"""The whole path with every part real: kubectl, the API server, OpenVPN, a kubelet and a pod."""

import pytest

from tests.lab import ACCESS_V4, ACCESS_V6, LAYOUTS, Cluster, Kubelet, Lab, LabError, eventually

pytestmark = pytest.mark.kubelet


@pytest.fixture(scope="module")
def shared_cluster():
    with Lab() as lab:
        yield Cluster(lab)


@pytest.fixture
def cluster(shared_cluster):
    """A cluster in which nothing translates, and no connection remembers a translation."""
    hosts = shared_cluster.control_plane, shared_cluster.gateway
    earlier = set(shared_cluster.topology.lab.processes())
    yield shared_cluster
    for process in set(shared_cluster.topology.lab.processes()) - earlier:
        process.kill()
    for host in hosts:
        host.kubeletdnat("cleanup")
        host.run("conntrack", "--flush")


def flags_for(cluster):
    networks = ["--node-access-network", ACCESS_V4, "--node-access-network", ACCESS_V6]
    return ["--kubeconfig", cluster.api.kubeconfig(), *networks]


@pytest.mark.parametrize("backend", LAYOUTS)
def test_kubectl_works_only_with_the_product_and_outlives_it(cluster, backend):
    pod, kubelet = cluster.pod, f"{cluster.kubelet.address}:10250"
    for result in (pod.exec("hostname", check=False), pod.logs(check=False)):
        assert result.returncode == 1
        assert kubelet in result.stderr
    with pytest.raises(LabError, match=f"{kubelet}: connect: connection refused"):
        pod.fetch()

    flags = [*flags_for(cluster), "--backend", backend]
    ends = cluster.topology.start_both(*flags)
    assert [list(end.host.netfilter()) for end in ends] == [[backend]] * 2
    assert pod.exec("hostname").stdout == pod.fetch() == "hello\n"
    assert pod.logs().stdout.startswith("tick 1\ntick 2\n")

    stream = pod.follow_logs()

    def keeps_ticking():
        latest = len(pod.logs().stdout.splitlines())
        stream.wait_for_output(f"tick {latest + 3}\n")

    keeps_ticking()
    for end in ends:
        end.kill()
    keeps_ticking()
    assert pod.exec("hostname").stdout == "hello\n"
    cluster.topology.start_both(*flags)
    keeps_ticking()

    lines = stream.output().split("\n")[:-1]
    assert stream.running
    assert lines == [f"tick {number}" for number in range(1, len(lines) + 1)]


def test_kubectl_reaches_an_ipv6_only_kubelet_that_joins_later(cluster):
    topology, address = cluster.topology, "2001:db8:1::12"
    ends = topology.start_both(*flags_for(cluster))
    machine = topology.add_machine("six", address)
    pod = Kubelet(topology.lab, machine, cluster.api, "six", address).run_pod("hello-six")
    for end in ends:
        eventually(lambda end=end: end.metrics()["kubeletdnat_rules"], equals=2)
    assert pod.exec("hostname").stdout == pod.fetch() == "hello-six\n"
