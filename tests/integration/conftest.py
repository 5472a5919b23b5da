"""Fixtures for tests in the lab. tests/lab/README.md describes them."""

from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from tests.lab import ACCESS_V4, ACCESS_V6, BACKENDS, ApiServer, Host, Lab, Topology
from tests.lab.hosted import HostedCluster
from tests.lab.image import build_once
from tests.lab.mesh import Mesh
from tests.lab.warm_start import WarmStart

# Kubernetes's programs then take much less CPU. The product passes it on to none of its own.
Host.variables["GOGC"] = 400
# OpenSSL's own defaults, as in the image. A machine's preference for P-384 triples a handshake's cost.
Host.variables["OPENSSL_CONF"] = "/dev/null"
# On busy cores, waking a second thread doubles what a request costs.
Host.kubernetes_variables["GOMAXPROCS"] = 1
# Our children inherit this. Go naps for 20 µs at a time while it works, and each nap interrupts a neighbour.
TIMER_SLACK, USUAL_SLACK, WIDE_SLACK = Path("/proc/self/timerslack_ns"), "50000", "4000000"
TIMER_SLACK.write_text(WIDE_SLACK)
# No test loads a server so that it would queue, and the queues cost a sixth of its time.
NO_QUEUES = "--enable-priority-and-fairness=false"


@pytest.fixture(scope="session", autouse=True)
def _warm_start():
    with closing(WarmStart({name: str(value) for name, value in Host.variables.items()})) as Host.warm_start:
        yield


@pytest.fixture
def cold_start(monkeypatch):
    """One-shot commands load their modules themselves, as they do for a user."""
    monkeypatch.setattr(Host, "warm_start", None)


@pytest.fixture
def lab():
    with Lab() as lab:
        yield lab


@pytest.fixture
def punctual():
    """For a test in which the product must wake within a millisecond."""
    TIMER_SLACK.write_text(USUAL_SLACK)
    yield
    TIMER_SLACK.write_text(WIDE_SLACK)


@pytest.fixture
def host(lab, request):
    """One bare host. It can reach the test's API server, if the test has one."""
    host = lab.host("host")
    if api := _api_of(request):
        api.connect(host)
    return host


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def shared_api():
    with Lab() as lab:
        yield ApiServer(lab.host("shared-api"), NO_QUEUES)


@pytest.fixture
def api(shared_api):
    """This worker's API server, with no Nodes."""
    shared_api.reset()
    return shared_api


@pytest.fixture
def private_api(lab):
    """An API server of the test's own, to stop or to damage. It costs seconds."""
    return ApiServer(lab.host("api"), NO_QUEUES)


@pytest.fixture
def topology(lab, request):
    """The standard network with a bare gateway, joined to the test's API server if it has one."""
    return Topology(lab, _api_of(request))


@pytest.fixture
def pod(topology):
    """The control-plane pod, with the old gateway at the tunnel's far end."""
    topology.use_old_gateway()
    return topology.control_plane


@pytest.fixture
def flags(request):
    """The least that the product needs: an access network, and a kubeconfig that can only read Nodes."""
    api = _api_of(request)
    return ["--kubeconfig", str(api.kubeconfig()), "--node-access-network", ACCESS_V4]


@pytest.fixture
def dual(flags):
    return [*flags, "--node-access-network", ACCESS_V6]


@pytest.fixture
def mesh(lab, api):
    return Mesh(lab, api)


@pytest.fixture
def streams():
    """Opens a stream on each of a replica's paths, in a world of gateways."""
    with ExitStack() as stack:
        yield lambda world, replica: [
            stack.enter_context(host.stream(address, timeout=5)) for host, address, _ in world.paths(replica)
        ]


@pytest.fixture(scope="module")
def hosted():
    """One for a module's tests, which need the `kubelet` marker and leave it as they found it."""
    with Lab() as lab:
        yield HostedCluster(lab)


@pytest.fixture(scope="module")
def images(tmp_path_factory, worker_id):
    """Built once for all workers, for tests with the markers `kubelet` and `online`."""
    own = tmp_path_factory.getbasetemp()
    built = build_once(own if worker_id == "master" else own.parent)
    # Only the build needs the machine's network, whose addresses may be the lab's too.
    with Lab() as lab, lab.host("nowhere").namespaces.network():
        yield built


def _api_of(request):
    if "private_api" in request.fixturenames:
        return request.getfixturevalue("private_api")
    if "api" in request.fixturenames or "flags" in request.fixturenames:
        return request.getfixturevalue("api")
    return None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Shows the end of each process's log under a failure."""
    report = yield
    if report.failed:
        for process in (process for lab in Lab.open for process in lab.processes()):
            ours = "kubeletdnat" in process.name
            if tail := process.tail(60 if ours else 8):
                report.sections.append((f"{process.name} (pid {process.pid})", tail))
    return report
