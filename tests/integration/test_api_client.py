"""The client and the watch against a real kube-apiserver."""

import base64
import json
import os
import shutil
import socket
import ssl
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from chains.addresses import parse_destination
from kubeletdnat.cluster import watch
from kubeletdnat.cluster.api import kubeconfig, resolver, tls
from kubeletdnat.cluster.api.client import Client
from kubeletdnat.errors import ApiError
from tests.integration.api_follower import Follower
from tests.integration.api_proxies import HttpProxy, SocksProxy
from tests.integration.scripted_api import serving
from tests.lab import ACCESS_V4, READ_NODES, ApiServer, Authority, Lab, eventually

EXEC_VERSION = "client.authentication.k8s.io/v1"
LEASES = "/apis/coordination.k8s.io/v1/namespaces/default/leases"
FOR_EVER = 3600  # as a timeout: a test that waits it out has failed


@pytest.fixture(autouse=True)
def nothing_configured(monkeypatch):
    for name in list(os.environ):
        if name.upper().endswith("_PROXY") or name.startswith("KUBE"):
            monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def old_server():
    with Lab() as lab:
        authority = Authority(lab.directory / "old", key_identifiers=False)
        yield ApiServer(lab.host("old-api"), "--watch-cache=false", authority=authority)


@pytest.fixture
def old_api(old_server):
    """An old cluster: its CA has no key identifiers, and it serves from etcd, so a compaction shows."""
    old_server.reset()
    return old_server


def edited(path, cluster=(), user=None):
    config = json.loads(path.read_text())
    config["clusters"][0]["cluster"].update(cluster)
    if user is not None:
        config["users"][0]["user"] = user
    path.write_text(json.dumps(config))
    return path


def plugin(script):
    return {"exec": {"apiVersion": EXEC_VERSION, "command": "sh", "args": ["-c", script]}}


def exec_credential(**status):
    return json.dumps({"apiVersion": EXEC_VERSION, "kind": "ExecCredential", "status": status})


def client_for(path):
    return Client(path and str(path), None, None)


def names(api, path, timeout=0, progress=None):
    with api.host.enter():
        return sorted(watch.list_all(client_for(path), watch.nodes(), timeout, progress))


def add(api, *node_names):
    for number, name in enumerate(node_names, 11):
        api.add_node(name, f"10.1.1.{number}")


# Lists and watches


def test_pages_are_one_snapshot_and_report_progress(api, monkeypatch):
    monkeypatch.setattr(watch, "PAGE_SIZE", 2)
    add(api, *"abcde")
    reports = []

    def progress(*report):
        if not reports:
            api.delete_node("e")
        reports.append(report)

    assert names(api, api.kubeconfig(), progress=progress) == list("abcde")
    assert reports == [(2, 5), (4, 5), (5, 5)]


def test_an_expired_continue_token_starts_the_list_over(old_api, monkeypatch):
    monkeypatch.setattr(watch, "PAGE_SIZE", 2)
    add(old_api, *"abcd")
    counts = []

    def progress(count, _total):
        if not counts:
            old_api.delete_node("a")
            old_api.compact()
        counts.append(count)

    assert names(old_api, old_api.kubeconfig(), 60, progress) == list("bcd")
    assert counts == [2, 2, 3]


def test_a_compacted_version_leads_to_a_list(old_api):
    add(old_api, "a", "b")
    follower = Follower(old_api.host, old_api.kubeconfig())
    follower.steps()
    old_api.delete_node("b")
    old_api.compact()
    follower.steps(2)
    assert (follower.story(), follower.failures) == (["+a +b", "-b"], [])


def test_only_real_differences_within_the_selector_are_delivered(api):
    for name in "abc":
        api.add_node(name, "10.1.1.11", labels={"pool": "x"})
    follower = Follower(api.host, api.kubeconfig(), "pool in (x, y)", silence=2.3)
    follower.steps()
    api.heartbeat("a")
    api.add_node("outside", "10.1.1.14")
    api.set_port("b", 10251)
    api.patch_node("c", {"metadata": {"labels": {"pool": "z"}}})
    follower.steps()
    assert " ".join(follower.story()) == "+a +b +c +b -c"
    assert follower.deliveries[1]["b"].port == 10251


def test_a_healthy_server_with_nothing_to_say_is_no_failure(api):
    follower = Follower(api.host, api.kubeconfig(), silence=2.3)
    assert follower.steps(2) == [0, 0]
    assert (follower.story(), follower.failures) == ([""], [])


def test_calls_from_several_threads_patch_a_node_and_create_leases(api):
    add(api, "a")
    client = client_for(api.admin_kubeconfig)
    with api.host.enter(), ThreadPoolExecutor(4) as threads:
        patch = {"metadata": {"annotations": {"city": "東京"}}}
        client.call("PATCH", "/api/v1/nodes/a", body=patch, content_type="application/merge-patch+json")
        bodies = [{"metadata": {"name": name}} for name in "wxyz"]
        created = list(threads.map(lambda body: client.call("POST", LEASES, body=body), bodies))
        with pytest.raises(ApiError, match="already exists") as caught:
            client.call("POST", LEASES, body=bodies[0])
    assert [json.loads(lease)["metadata"]["name"] for lease in created] == list("wxyz")
    assert api.get_node("a")["metadata"]["annotations"]["city"] == "東京"
    assert caught.value.status == 409


# Credentials


def test_401_and_403_fail_at_once_and_name_the_verb_and_the_resource(api):
    with pytest.raises(ApiError, match=r"HTTP 401.*a role that may list nodes"):
        names(api, api.kubeconfig_for("unknown-token"), FOR_EVER)
    with pytest.raises(ApiError, match=r"HTTP 403.*grant a role that may list nodes"):
        names(api, api.kubeconfig(rules=[]), FOR_EVER)
    missing = "may create leases.coordination.k8s.io in namespace default"
    with api.host.enter(), pytest.raises(ApiError, match=missing):
        client_for(api.kubeconfig()).call("POST", LEASES, body={"metadata": {"name": "a"}})


def test_a_pods_service_account_is_enough(api, tmp_path, monkeypatch):
    add(api, "a")
    api.grant("kubeletdnat", READ_NODES)
    (tmp_path / "token").write_text(api.token() + "\n")
    shutil.copy(api.authority.certificate, tmp_path / "ca.crt")
    monkeypatch.setattr(kubeconfig, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", api.address)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(api.port))
    assert names(api, None) == ["a"]


def test_a_pod_goes_by_the_advertised_address_while_the_service_has_no_endpoint(api, host):
    def add_rule(chain, priority, verdict):
        hook = f"type {chain} hook output priority {priority}"
        host.nft(f"table ip lab {{ chain on_{chain} {{ {hook}; tcp dport 443 {verdict}; }}; }}\n")

    api.grant("kubeletdnat", READ_NODES)
    host.sh(f"mkdir -p {kubeconfig.SERVICE_ACCOUNT}")
    host.file("/run/secrets/kubernetes.io/serviceaccount/token").write_text(api.token())
    shutil.copy(api.authority.certificate, host.file("/run/secrets/kubernetes.io/serviceaccount/ca.crt"))
    add_rule("nat", -100, f"dnat to {api.address}:{api.port}")
    in_a_pod = {"KUBERNETES_SERVICE_HOST": api.address, "KUBERNETES_SERVICE_PORT": 443}
    sidecar = host.sidecar(
        "--node-access-network", ACCESS_V4, "--watch-timeout=1s", env=in_a_pod
    ).wait_ready()

    add_rule("filter", -150, "reject with tcp reset")
    sidecar.process.wait_for_output("watch failed")
    api.add_node("worker", "10.1.1.12")
    eventually(lambda: "10.254.1.12" in str(host.netfilter()))


@pytest.mark.parametrize("from_plugin", [False, True], ids=["embedded", "plugin"])
def test_keys_need_no_temporary_directory_and_leave_no_descriptor(api, tmp_path, monkeypatch, from_plugin):
    add(api, "a")
    path = api.kubeconfig()
    if from_plugin:
        identity = api.authority.issue("kubeletdnat")
        pair = {"clientCertificateData": identity.certificate, "clientKeyData": identity.key}
        (tmp_path / "answer").write_text(exec_credential(**{k: file.read_text() for k, file in pair.items()}))
        edited(path, user=plugin(f"cat {tmp_path}/answer"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    descriptors, written = set(os.listdir("/proc/self/fd")), path.read_bytes()
    assert names(api, path) == ["a"]
    assert set(os.listdir("/proc/self/fd")) <= descriptors
    assert path.read_bytes() == written


def test_a_failing_plugin_is_an_error_and_not_an_anonymous_request(api):
    with pytest.raises(ApiError, match="the credential plugin sh exited with status 1"):
        names(api, edited(api.kubeconfig(), user=plugin("exit 1")), FOR_EVER)


def test_a_broken_kubeconfig_leaves_the_last_good_one_in_use(api, caplog):
    path = api.kubeconfig()
    client = client_for(path)
    path.write_text("users: [")
    with api.host.enter():
        assert [watch.list_all(client, watch.nodes(), 0) for _ in range(3)] == [{}, {}, {}]
    assert caplog.messages == ["keeping the last good API configuration"]


def test_impersonation_is_sent(api):
    identity = api.authority.issue("admin", groups=["system:masters"])
    user = {"client-certificate": str(identity.certificate), "client-key": str(identity.key)}
    user |= {"as": "zoë", "as-uid": "7", "as-groups": ["x", "y"], "as-user-extra": {"a.test/b": ["1", "2"]}}
    client = client_for(edited(api.kubeconfig(), user=user))
    with api.host.enter():
        review = client.call("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", body={})
    assert json.loads(review)["status"]["userInfo"] == {
        "username": "zoë",
        "uid": "7",
        "groups": ["x", "y", "system:authenticated"],
        "extra": {"a.test/b": ["1", "2"]},
    }


# TLS


@pytest.fixture
def strict_by_default(monkeypatch):
    """Gives every Python the default of 3.13."""
    make = tls.create_urllib3_context
    monkeypatch.setattr(
        tls, "create_urllib3_context", lambda **options: make(**options, verify_flags=ssl.VERIFY_X509_STRICT)
    )


def test_an_old_ca_that_strict_verification_refuses_is_accepted(old_api, strict_by_default):
    strict = ssl.create_default_context(cafile=old_api.authority.certificate)
    strict.verify_flags |= ssl.VERIFY_X509_STRICT
    with (
        old_api.host.dial(old_api.address, old_api.port) as plain,
        pytest.raises(ssl.SSLCertVerificationError, match="Key Identifier"),
    ):
        strict.wrap_socket(plain, server_hostname=old_api.address)
    add(old_api, "a")
    assert names(old_api, old_api.kubeconfig()) == ["a"]


def test_a_wrong_ca_or_name_still_fails_and_at_once(old_api, tmp_path):
    stranger = base64.b64encode(Authority(tmp_path, key_identifiers=False).certificate.read_bytes()).decode()
    for wrong in [
        {"certificate-authority-data": stranger},
        {"certificate-authority-data": None},
        {"tls-server-name": "other.test"},
        {"server": f"https://127.0.0.2:{old_api.port}"},
    ]:
        with pytest.raises(ApiError, match="its certificate is not trusted"):
            names(old_api, edited(old_api.kubeconfig(), wrong), FOR_EVER)


@pytest.mark.parametrize(
    "cluster",
    [
        {"tls-server-name": "kubernetes"},
        {"insecure-skip-tls-verify": True, "certificate-authority-data": None},
    ],
    ids=["tls-server-name", "insecure"],
)
@pytest.mark.filterwarnings("ignore:Unverified HTTPS request")
def test_an_address_that_is_not_in_the_certificate_can_be_used(api, cluster):
    add(api, "a")
    assert names(api, edited(api.kubeconfig(server=f"https://127.0.0.2:{api.port}"), cluster)) == ["a"]


# Proxies and endpoints


@pytest.mark.parametrize("scheme", ["http", "https", "socks5"])
def test_proxy_url_is_used_whatever_no_proxy_says(lab, api, monkeypatch, scheme):
    add(api, "a")
    kind = SocksProxy if scheme == "socks5" else HttpProxy
    proxy = kind(lab, api.host, api, serving(api.authority) if scheme == "https" else None)
    monkeypatch.setenv("NO_PROXY", "*")
    cluster = {"proxy-url": f"{scheme}://127.0.0.1:{proxy.port}", "tls-server-name": "kubernetes"}
    client = client_for(edited(api.kubeconfig(server="https://behind.test"), cluster))
    with api.host.enter():
        assert list(watch.list_all(client, watch.nodes(), 0)) == ["a"]
    assert proxy.targets == ["behind.test:443"]
    assert client.endpoints() == {parse_destination(f"127.0.0.1:{proxy.port}")}


def test_the_pages_of_a_list_share_a_connection(lab, api, monkeypatch):
    monkeypatch.setattr(watch, "PAGE_SIZE", 1)
    add(api, *"abc")
    proxy = HttpProxy(lab, api.host, api)
    assert names(api, edited(api.kubeconfig(), {"proxy-url": f"http://127.0.0.1:{proxy.port}"})) == list(
        "abc"
    )
    assert len(proxy.targets) == 1


def test_the_environments_proxy_gets_its_own_password_only_and_yields_to_no_proxy(lab, api, monkeypatch):
    proxy, path = HttpProxy(lab, api.host, api), api.kubeconfig(token=True)
    monkeypatch.setenv("HTTPS_PROXY", f"me:p%40ss@127.0.0.1:{proxy.port}")
    assert names(api, path) == []
    assert proxy.headers["Proxy-Authorization"] == "Basic " + base64.b64encode(b"me:p@ss").decode()
    assert "Authorization" not in proxy.headers
    monkeypatch.setenv("NO_PROXY", f"{api.address}/32")
    assert names(api, path) == []
    assert proxy.targets == [f"{api.address}:{api.port}"]


@pytest.mark.parametrize("scheme", ["http", "socks5"])
def test_a_proxy_that_is_down_is_named_without_its_password(api, scheme):
    path = edited(api.kubeconfig(), {"proxy-url": f"{scheme}://me:s3cret@127.0.0.1:9"})
    with pytest.raises(ApiError, match=f"through {scheme}://127.0.0.1:9: Connection refused") as caught:
        names(api, path)
    assert "s3cret" not in str(caught.value)


def test_endpoints_follow_dns_and_outlast_its_failure(tmp_path, monkeypatch):
    answers = [["192.0.2.1", "2001:db8::1"], [], [], ["192.0.2.2"]]

    def resolve(_host, port, **_):
        if addresses := answers and answers.pop(0):
            return [(0, 0, 0, "", (address, port)) for address in addresses]
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(resolver, "REFRESH", 0)
    (tmp_path / "empty").touch()
    client = Client(str(tmp_path / "empty"), None, "https://api.test")
    before = {parse_destination("192.0.2.1:443"), parse_destination("[2001:db8::1]:443")}
    assert client.endpoints() == before
    assert eventually(lambda: (now := client.endpoints()) != before and [now]) == [
        {parse_destination("192.0.2.2:443")}
    ]
