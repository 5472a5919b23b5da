"""The manual's commands, run as they stand, on two real clusters with the built image.

The tests are one story, in order: each begins where the last one ended.
"""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPException
from itertools import product

import pytest
import yaml

from tests.lab import Lab, eventually
from tests.lab.handshake import is_answered
from tests.lab.hosted import probes
from tests.lab.mesh import INTERFACE, KEY, KEY_FILE
from tests.lab.two_clusters import BOTH, NEW, OLD, SEED, SEED_NAMESPACE, TwoClusters, pods

pytestmark = [pytest.mark.kubelet, pytest.mark.online, pytest.mark.timeout(1200)]

SHOW_KEY = "wg", "show", INTERFACE, "private-key"
PROBE = (
    "/api/v1/namespaces/default/configmaps?dryRun=All",
    json.dumps({"metadata": {"name": "probe", "labels": {"probe": "webhook"}}}),
    {"Content-Type": "application/json"},
)


@pytest.fixture(scope="module")
def world(images):
    with Lab() as lab:
        yield TwoClusters(lab, images)


def traces(world):
    """What the node and its Node have of ours."""
    node = world.node
    found = {
        "rules": re.search("table inet kubeletdnat|KDNAT|node-access", str(node.netfilter())),
        "routes": re.search(r"10\.254\.|198\.19\.", node.ip("route show table all")),
        "link": INTERFACE in node.ip("link show"),
        "key": world.kubelet.host.file(KEY_FILE).exists(),
        "annotations": "kubeletdnat.io" in str(world.api.get_node("worker")["metadata"]["annotations"]),
    }
    return {name for name in found if found[name]}


def leftovers(world):
    """The objects of both clusters that name us."""
    policies = "validatingadmissionpolicies,validatingadmissionpolicybindings"
    hosted = f"namespaces,clusterroles,clusterrolebindings,roles,rolebindings,{policies},serviceaccounts"
    names = [
        name
        for api, kinds in (
            (world.api, f"{hosted},deployments,replicasets,pods,leases"),
            (world.seed.api, "services,secrets,configmaps"),
        )
        for name in api.kubectl("get", kinds, "--all-namespaces", "--output=name").stdout.split()
    ]
    specs = [str(pod["spec"]) for pod in pods(world.seed.api, SEED_NAMESPACE)]
    return [name for name in names + specs if "kubeletdnat" in name]


def ready_pods(api, namespace):
    return [
        pod["metadata"]["name"]
        for pod in pods(api, namespace)
        if any(container["ready"] for container in pod["status"].get("containerStatuses", []))
    ]


def fleet(world):
    said = world.workstation.kubeletdnat("fleet", "--context=seed", "--output=json", check=False).stdout
    return {row["name"]: row["state"] for row in json.loads(said)["controlPlanes"]}


def test_one_apply_makes_a_control_plane_that_works_once_its_first_node_has_joined(world):
    world.follow("getting-started.md", "Install the router", "Add a tenant")
    eventually(world.api.ready, 60)  # the seed's kube-proxy hears of the ready pod after kubectl does
    assert world.api.list_nodes() == []

    world.join_node()
    probes.register_aggregated_api(world.api)
    eventually(world.what_works, 120, equals=BOTH)
    eventually(lambda: probes.works(world.api, "aggregated-api", 10), 60)
    eventually(lambda: fleet(world), 60, equals={"hosted-cluster/apiserver": "ok"})
    assert "No step is broken." in (said := world.follow("getting-started.md", "Check it"))
    assert re.search(r"^ok +selector ", said, re.MULTILINE)
    assert re.search(r"^hosted-cluster/apiserver +ok +1/1 ", said, re.MULTILINE)
    assert world.our_images() == [OLD] * 3
    assert "privileged" not in str([pod["spec"] for pod in pods(world.api, "kube-system")])
    assert traces(world) == set()
    world.api.kubectl("delete", "apiservice", "v1.aggregated.lab.example")  # it would hold up namespaces


def test_a_second_tenant_with_the_same_ranges_shares_the_address_behind_each_kind_of_service(world, images):
    seed = world.seed.api

    def both_work():
        for host in (world.seed.host, world.internet):
            host.run("conntrack", "--delete", "--proto=udp", check=False)
        for tenant in (world, other):
            said = eventually(
                lambda t=tenant: (
                    t.api.kubectl("exec", probes.BACKEND, "--", "cat", "/dev/shm/name", check=False).stdout
                ),
                60,
            )
            assert said.strip() == tenant.namespace

    with Lab() as lab:
        other = TwoClusters(lab, images, beside=world)
        other.follow("getting-started.md", "Add a tenant")
        other.join_node()
        eventually(other.what_works, 120, equals=BOTH)
        for tenant in (world, other):
            tenant.api.kubectl(
                "exec", probes.BACKEND, "--", "sh", "-c", f"echo {tenant.namespace} > /dev/shm/name"
            )
        both_work()
        assert (
            "No step is broken."
            in world.seed.exec(
                world.seed.pod("kubeletdnat", "kubeletdnat-router"), "kubeletdnat", "doctor"
            ).stdout
        )

        # A tenant has its gateways' keys, and may learn any replica's public one.
        def is_let_in(tenant, host):
            gateway, *_ = eventually(lambda: ready_pods(tenant.api, "kube-system"), 60)
            private = tenant.api.kubectl("exec", "-n", "kube-system", gateway, "--", *SHOW_KEY).stdout
            (public,) = keys(host, "member", "kube-system")
            return any(is_answered(tenant.node, private, public, ("192.0.2.2", 7838)) for _ in range(5))

        assert [is_let_in(*pair) for pair in product((world, other), repeat=2)] == [True, False, False, True]

        service = "patch", "service", "kubeletdnat-router", "--namespace=kubeletdnat"
        seed.kubectl(*service, '--patch={"spec": {"sessionAffinity": "ClientIP"}}')
        both_work()
        seed.kubectl(*service, '--patch={"spec": {"sessionAffinity": "None"}}')

        # The endpoint stays, so that no API server restarts. A firewall passes it on to the node's port.
        upgrade = "upgrade kubeletdnat manifests/seed-chart --kube-context=seed --namespace=kubeletdnat"
        world.workstation.sh(f"helm {upgrade} --reuse-values --set=service.type=NodePort,balancerSeconds=1")
        forward = f"udp dport 7838 dnat to {SEED}:30838"
        world.internet.nft(
            f"table ip lab_port {{ chain c {{ type nat hook prerouting priority dstnat; {forward}; }}; }}\n"
        )
        both_work()
        seed.kubectl("delete", "deployment,service", "--all", f"--namespace={other.namespace}")
        seed.kubectl(
            "delete", "pods,configmaps", "--all", f"--namespace={other.namespace}", "--grace-period=1"
        )


def test_a_stream_outlives_the_end_of_every_routers_process_and_their_upgrade(world):
    ticks = world.api.spawn_kubectl(
        "exec", probes.BACKEND, "--", "sh", "-c", "for n in $(seq 3000); do echo $n; sleep 0.1; done"
    )

    def goes_on():
        ticks.wait_for_output(f"\n{len(ticks.output().split()) + 20}\n")

    goes_on()
    for router in pods(world.seed.api, "kubeletdnat"):
        world.seed.exec(router, "sh", "-c", "kill 1", check=False)
    goes_on()
    world.follow("upgrading.md", "Upgrade the router")

    def images():
        found = world.seed.api.request("GET", "/api/v1/namespaces/kubeletdnat/pods")["items"]
        return [pod["spec"]["containers"][0]["image"] for pod in found]

    eventually(images, 120, equals=[NEW] * 2)
    goes_on()
    ticks.kill()


def test_an_upgrade_of_the_container_upgrades_the_gateways_and_the_old_pod_fails_no_call(world):
    (old,) = pods(world.seed.api, SEED_NAMESPACE)
    failures = []

    def keep_calling():
        """Until the old API server has gone, which is 5 s after its SIGTERM."""
        with suppress(OSError, HTTPException), closing(world.connection_to(old)) as connection:
            for _ in range(3000):
                connection.request("POST", *PROBE)
                if "served by backend" not in (answer := connection.getresponse().read().decode()):
                    failures.append(answer)
                time.sleep(0.1)

    with ThreadPoolExecutor() as pool:
        calling = pool.submit(keep_calling)
        world.follow("upgrading.md", "Upgrade the container")
        calling.result()
    assert failures == []
    eventually(world.our_images, 120, equals=[NEW] * 3)
    eventually(world.what_works, 60, equals=BOTH)


def test_removing_the_container_and_one_command_leave_nothing_in_either_cluster(world):
    world.follow("upgrading.md", "Remove the container", "Remove the router")
    world.internet.nft("delete table ip lab_port\n")
    eventually(lambda: leftovers(world), 90, equals=[])
    assert traces(world) == set()


def test_one_install_and_one_apply_make_rules_alone_work(world):
    assert world.what_works() == set()

    said = world.follow("rules-alone.md")
    assert world.what_works() == BOTH
    assert re.search(
        r"^ok +interface +clusternet is up .* on (wireguard-go|the kernel's)", said, re.MULTILINE
    )
    assert re.search(r"^ok +services ", said, re.MULTILINE)
    assert world.our_images() == [OLD] * 3
    assert traces(world) == set()


def test_the_kubeconfig_can_do_nothing_else(world):
    def may(*what):
        command = ["kubectl", "--kubeconfig=tunnel/kubeconfig", f"--server={world.api.url}", "auth", "can-i"]
        return world.workstation.run(*command, *what, check=False).stdout.strip()

    assert may("watch", "nodes") == may("create", "leases", "--namespace=kubeletdnat") == "yes"
    assert may("patch", "nodes") == may("create", "leases", "--namespace=kube-system") == "no"
    assert may("get", "secrets", "--namespace=kubeletdnat") == may("list", "pods") == "no"


def keys(world, kind, namespace="kubeletdnat"):
    leases = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
    found = world.api.request("GET", f"{leases}?labelSelector=kubeletdnat.io/{kind}")["items"]
    return {lease["metadata"]["annotations"][KEY] for lease in found}


def announced_key(world):
    return world.api.get_node("worker")["metadata"]["annotations"].get(KEY)


def test_rotation_leaves_no_old_key_or_token_in_force(world):
    old_keys = keys(world, "gateway") | keys(world, "member")
    old = yaml.safe_load((world.workstation.directory / "tunnel/kubeconfig").read_text())
    revoked = world.api.kubeconfig_for(old["users"][0]["user"]["token"])

    world.follow("upgrading.md", "Rotate the WireGuard keys")
    # Before the API server restarts, or a gateway's Lease would be left to expire.
    eventually(lambda: keys(world, "gateway") & old_keys, 60, equals=set())
    world.follow("upgrading.md", "Rotate the token")
    eventually(world.what_works, 60, equals=BOTH)
    assert keys(world, "member") - old_keys
    ask = ["kubectl", f"--kubeconfig={revoked}", "get", "--raw=/api/v1/nodes"]
    eventually(lambda: "You must be logged in" in world.workstation.run(*ask, check=False).stderr, 60)


def test_the_mesh_comes_changes_its_key_and_goes_while_the_gateways_stay(world):
    world.follow("upgrading.md", "Add the mesh")
    eventually(lambda: traces(world), 60, equals={"rules", "routes", "link", "key", "annotations"})
    eventually(world.what_works, 90, equals=BOTH)

    old = announced_key(world)
    world.follow("upgrading.md", "Rotate a node's key")
    eventually(lambda: announced_key(world) != old, 90)
    eventually(world.what_works, 90, equals=BOTH)

    world.follow("upgrading.md", "Remove the mesh")
    assert traces(world) == set()
    eventually(world.what_works, 60, equals=BOTH)


def test_uninstalling_leaves_nothing_on_the_node_or_in_either_cluster(world):
    world.follow("upgrading.md", "Add the mesh")
    eventually(lambda: len(traces(world)), 60, equals=5)

    world.follow("upgrading.md", "Uninstall")
    assert traces(world) == set()
    assert leftovers(world) == []
    assert world.what_works() == set()
