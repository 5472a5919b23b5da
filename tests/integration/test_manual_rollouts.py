"""Upgrades and replaced pods, by the manual's commands, on two real clusters with the built image.

The tests are one story, in order: each begins where the last one ended.
"""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import pytest

from tests.lab import Lab, consistently, eventually, find
from tests.lab.client import ApiError
from tests.lab.hosted import web
from tests.lab.hosted.probes import BACKEND
from tests.lab.two_clusters import BOTH, NEW, SEED_NAMESPACE, TwoClusters, pods
from tests.lab.webhooks import BOTH as WEBHOOK_KINDS
from tests.lab.webhooks import NAME, CatchAll

pytestmark = [pytest.mark.kubelet, pytest.mark.online, pytest.mark.timeout(1200)]

SCALE = f"/apis/apps/v1/namespaces/{SEED_NAMESPACE}/deployments/apiserver/scale"
OWN_ENDPOINTS = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes"


@pytest.fixture(scope="module")
def world(images):
    with Lab() as lab:
        world = TwoClusters(lab, images)
        world.start_control_plane()
        world.join_node()
        yield world


def test_the_openvpn_server_carries_exec_and_a_webhook_over_tcp_alone(world):
    # Stateless: conntrack would not know the watches that are open, and would drop their events.
    world.internet.nft(
        "table ip lab { chain only_tcp { type filter hook forward priority filter; policy drop; "
        "tcp sport { 443, 6443 } accept; tcp dport { 443, 6443 } accept; }; }\n"
    )
    world.follow(
        "tunnels.md", "Make the certificates", "Install the gateway", "Add the server and the sidecar"
    )
    eventually(world.what_works, 120, equals=BOTH)
    assert (
        world.seed.exec(world.seed.pod(SEED_NAMESPACE, "apiserver"), "kubeletdnat", "doctor").returncode == 0
    )


def test_openvpn_is_upgraded_and_uninstalled_in_the_same_way(world):
    world.follow("upgrading.md", "Upgrade")
    eventually(world.our_images, 120, equals=[NEW] * 2)
    eventually(world.what_works, 120, equals=BOTH)

    world.follow("upgrading.md", "Uninstall")
    world.follow("tunnels.md", "Upgrade and uninstall")
    left = world.seed.api.kubectl(
        "get", "deployments,services,secrets,configmaps", "--all-namespaces", "--output=name"
    )
    assert not re.search("kubeletdnat|vpn", left.stdout)
    world.internet.nft("delete chain ip lab only_tcp\n")


def test_the_page_on_rules_alone_then_moves_the_cluster_to_wireguard(world):
    assert world.what_works() == set()
    world.follow("rules-alone.md")
    assert world.what_works() == BOTH


def tenants_objects(world):
    """But for their status, which is the kubelet's."""
    kinds = ",".join([*WEBHOOK_KINDS, "namespaces", "nodes", "pods", "services", "configmaps", "deployments"])
    found = json.loads(world.api.kubectl("get", kinds, "--all-namespaces", "--output=json").stdout)["items"]
    for thing in found:
        del thing["metadata"]["resourceVersion"]
    return [thing | {"status": None} for thing in found]


def is_judged(world):
    """The webhook refuses this name, so a fail-open one that is out of reach would let it in."""
    try:
        world.api.request(
            "POST", "/api/v1/namespaces/default/secrets?dryRun=All", {"metadata": {"name": "probe"}}
        )
    except ApiError as error:
        return f'{NAME}\\" denied the request: served by backend' in str(error)
    return False


def is_serving(world):
    with suppress(OSError):
        return is_judged(world) and world.what_works() == BOTH
    return False


def newcomer(api, namespace, old):
    """Waits for a pod that is none of the old, and that has an address."""
    known = {pod["metadata"]["uid"] for pod in old}

    def new():
        return [
            pod
            for pod in pods(api, namespace)
            if pod["metadata"]["uid"] not in known and "podIP" in pod["status"]
        ]

    return eventually(new, 60)[0]


def test_rollouts_that_cannot_reach_the_other_end_halt_and_the_old_pods_serve_on(world):
    gateways = (world.api, "kubeletdnat", "deployment/kubeletdnat-wireguard-gateway")
    replicas = (world.seed.api, SEED_NAMESPACE, "deployment/apiserver")

    def kubectl(end, *words):
        api, namespace, deployment = end
        api.kubectl(f"--namespace={namespace}", *words[:2], deployment, *words[2:])

    def readiness(end):
        """Of each container, by its pod."""
        return {
            pod["metadata"]["name"]: {
                each["name"]: each["ready"] for each in pod["status"].get("containerStatuses", [])
            }
            for pod in pods(*end[:2])
        }

    old = {end: pods(*end[:2]) for end in (gateways, replicas)}
    expected = {end: readiness(end) for end in old}
    assert all(all(each.values()) for end in old for each in expected[end].values())
    # New gateways land where UDP is blocked. New replicas have a mistyped endpoint.
    allowed = ", ".join(pod["status"]["podIP"] for pod in old[gateways])
    world.node.nft(
        "table ip lab_udp { chain passing { type filter hook forward priority filter; "
        f"udp dport 7838 ip daddr 192.0.2.2 ip saddr != {{ {allowed} }} drop; }}; }}\n"
    )
    kubectl(gateways, "rollout", "restart")
    kubectl(replicas, "set", "env", "--containers=kubeletdnat", "KUBELETDNAT_ENDPOINT=192.0.2.22:7838")

    for end, others in ((gateways, {}), (replicas, {"apiserver": True})):
        name = newcomer(*end[:2], old[end])["metadata"]["name"]
        expected[end][name] = {"kubeletdnat": False} | others
        logs = ["logs", f"--namespace={end[1]}", name, "--container=kubeletdnat"]
        eventually(lambda: "others have a tunnel" in end[0].kubectl(*logs, check=False).stdout, 90)  # noqa: B023
    eventually(lambda: {end: readiness(end) for end in old}, 60, equals=expected)
    consistently(lambda: {end: readiness(end) for end in old} == expected and world.what_works() == BOTH, 10)

    for end in old:
        kubectl(end, "rollout", "undo")
    world.node.nft("delete table ip lab_udp\n")
    eventually(lambda: len(world.our_images()), 60, equals=3)


def test_exec_logs_and_a_forwarded_port_outlive_an_upgrade_of_the_gateways(world):
    old, host = pods(world.api, "kubeletdnat"), world.workstation

    def kubectl(*words):
        return host.spawn(find("kubectl"), f"--kubeconfig={world.api.admin_kubeconfig}", *words)

    ticks = "for i in $(seq 3000); do echo tick | tee /proc/1/fd/1; sleep 0.2; done"
    followers = kubectl("exec", BACKEND, "--", "sh", "-c", ticks), kubectl("logs", "--follow", BACKEND)
    forwarder = kubectl("port-forward", BACKEND, f"18080:{web.HTTP_PORT}")

    def all_go_on():
        counts = [each.output().count("tick") for each in followers]
        for follower, count in zip(followers, counts, strict=True):
            follower.wait_until(lambda one=follower, before=count: one.output().count("tick") > before, 20)
        return web.who_serves(host, "127.0.0.1", 18080) == BACKEND

    def remaining():
        names = world.api.kubectl("get", "pods", "--namespace=kubeletdnat", "--output=name").stdout
        return [pod for pod in old if pod["metadata"]["name"] in names]

    forwarder.wait_for_output("Forwarding from")
    assert all_go_on()
    upgrade = "upgrade kubeletdnat manifests/chart --reuse-values --wait --set=gateways.flags.log-debug=false"
    host.sh(f"helm --kube-context=hosted --namespace=kubeletdnat {upgrade}")
    # Only the one that carries the streams is left.
    uids = {pod["metadata"]["uid"] for pod in old}
    eventually(lambda: uids.isdisjoint(pod["metadata"]["uid"] for pod in pods(world.api, "kubeletdnat")), 90)
    eventually(lambda: len(remaining()), 60, equals=1)
    consistently(lambda: all_go_on() and world.what_works() == BOTH and len(remaining()) == 1, 3)
    for each in (*followers, forwarder):
        each.kill()


def test_an_upgrade_replaces_every_pod_and_the_api_server_refuses_nobody(world):
    def upgrade():
        world.follow("upgrading.md", "Upgrade")
        eventually(world.our_images, 120, equals=[NEW] * 3)
        eventually(world.what_works, 60, equals=BOTH)

    with ThreadPoolExecutor() as pool, world.workstation.naming_icmp():
        upgrading = pool.submit(upgrade)
        while not wait([upgrading], 0.01).done:
            world.workstation.dial(world.api.address, world.api.port).close()
        upgrading.result()


# Last, since Kubernetes's controllers then stay away from the API server for up to a minute.
@pytest.mark.parametrize("policy", ["Fail", "Ignore"])
def test_a_control_plane_that_is_replaced_under_catch_all_webhooks_is_back_within_15_seconds(world, policy):
    seed = world.seed.api
    # The last upgrade's gateways may still be draining.
    eventually(lambda: "deletionTimestamp" not in str(world.api.request("GET", "/api/v1/pods")), 120)
    with CatchAll(world.api, {"namespace": "default", "name": "webhook"}, policy):
        assert is_serving(world)
        before, old = tenants_objects(world), pods(seed, SEED_NAMESPACE)

        # The worst case: the old ones empty the Service `kubernetes`, and are gone before the new ones start.
        eventually(lambda: world.api.request("GET", OWN_ENDPOINTS)["endpoints"], 30)
        seed.request("PATCH", SCALE, {"spec": {"replicas": 0}})
        eventually(lambda: not world.api.request("GET", OWN_ENDPOINTS)["endpoints"])
        # Those that an earlier rollout removed may still serve the gateways' watches.
        for pod in seed.request("GET", f"/api/v1/namespaces/{SEED_NAMESPACE}/pods")["items"]:
            world.seed.kubelet.containerd.kill(pod)
        seed.request("PATCH", SCALE, {"spec": {"replicas": len(old)}})
        new = newcomer(seed, SEED_NAMESPACE, old)
        eventually(lambda: world.readiness_of(new), 120)
        listening = time.monotonic()
        eventually(lambda: world.readiness_of(new), 120, equals=200)
        up = time.monotonic()

        eventually(lambda: is_serving(world), 90)
        seconds = time.monotonic() - up
        print(f"{policy}: back {seconds:.1f} s after /readyz, which took {up - listening:.1f} s")
        assert seconds < 15
        assert tenants_objects(world) == before
