"""The chart renders what kustomize builds, is valid, and refuses bad values in plain words."""

import os
import subprocess

import pytest
import yaml

from kubeletdnat import __version__
from tests.lab import manifests
from tests.lab.manifests import MANIFESTS, NAMESPACE, build, of_kind
from tests.lab.programs import find

CHART = MANIFESTS / "chart"
REMOTE = {"KUBELETDNAT_REMOTE_NETWORK": "10.96.0.0/12,fd00:96::/108"}
NO_GATEWAYS = "gateways.enabled=false,controlPlane.token=false,controlPlane.serviceChecks=false"
MESH = f"{NO_GATEWAYS},mesh.enabled=true,mesh.clusterCIDRs={{172.25.0.0/16}},wireguardGo=true"
EVERYTHING = "mesh.enabled=true,vpn.enabled=true,controlPlane.events=true,wireguardGo=true"


def helm(*args):
    return subprocess.run([find("helm"), *args], capture_output=True, text=True, timeout=60)


def render(values="", *more, namespace=NAMESPACE):
    result = helm("template", "any", CHART, f"--namespace={namespace}", f"--set={values}", *more)
    assert (result.returncode, result.stderr) == (0, "")
    return list(filter(None, yaml.safe_load_all(result.stdout)))


def containers(thing):
    pod = thing["spec"]["template"]["spec"]
    return pod.get("initContainers", []) + pod["containers"]


def by_name(entries):
    return {entry["name"]: entry for entry in entries}


def comparable(objects):
    """With the settings as the containers get them, and without what belongs to one tool."""
    settings = {thing["metadata"]["name"]: thing["data"] for thing in of_kind(objects, "ConfigMap")}
    for thing in of_kind(objects, "Deployment", "DaemonSet"):
        for container in containers(thing):
            variables = {}
            for source in container.pop("envFrom", []):
                variables |= settings[source["configMapRef"]["name"]]
            variables |= {each["name"]: each.get("value", each) for each in container.get("env", [])}
            if container["name"] == "forwarding":  # a script, which reads only some
                variables = {name: variables[name] for name in variables if name in container["command"][-1]}
            container["env"] = {name: value for name, value in variables.items() if value}
            container["volumeMounts"] = by_name(container.get("volumeMounts", []))
            container["image"] = container["image"].replace("openvpn", "kubeletdnat")
            container.pop("imagePullPolicy", None)
        pod = thing["spec"]["template"]["spec"]
        pod["volumes"] = by_name(pod.get("volumes", []))
    for thing in of_kind(objects, "ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding"):
        thing["metadata"].pop("namespace", None)  # kustomize does not know that these have none
        for rule in thing["spec"].get("validations", []):
            rule["expression"] = rule["expression"].split()  # and it folds long lines anew
    return {
        (thing["kind"], thing["metadata"]["name"]): thing
        for thing in objects
        if thing["kind"] not in ("Namespace", "ConfigMap")
    }


@pytest.mark.parametrize(
    ("values", "part", "settings", "components"),
    [
        ("", "gateways/cluster", {}, ["service-checks"]),
        (
            "remoteNetworks={10.96.0.0/12,fd00:96::/108},wireguardGo=true,iptablesLegacy=true,"
            "controlPlane.serviceChecks=false,controlPlane.events=true,flags.on-clash=reassign",
            "gateways/cluster",
            REMOTE | {"KUBELETDNAT_ON_CLASH": "reassign"},
            ["forwarding", "wireguard-go", "iptables-legacy", "events"],
        ),
        (MESH, "mesh/cluster", {}, []),
        (
            f"{NO_GATEWAYS},vpn.enabled=true,remoteNetworks={{10.96.0.0/12,fd00:96::/108}}",
            "vpn/cluster",
            REMOTE,
            ["forwarding"],
        ),
    ],
    ids=["no values", "gateways", "mesh", "vpn"],
)
def test_a_part_and_its_components_add_up_to_the_chart(tmp_path, values, part, settings, components):
    """The generator takes the chart's workloads apart, and hand-kept kustomizations put them together."""
    rendered = render(f"image.repository=localhost/kubeletdnat,image.tag=lab,{values}", "--no-hooks")
    built = build(manifests.edited(tmp_path / "copy", part, settings, components))
    assert yaml.dump(comparable(rendered)) == yaml.dump(comparable(built))


def test_monitoring_is_off_by_default_and_has_the_labels_and_names_of_the_part():
    kinds = "PodMonitor", "PrometheusRule", "ConfigMap"
    rendered = render("monitoring.enabled=true", namespace="monitoring")
    for kind in kinds:
        assert of_kind(rendered, kind) == of_kind(build("monitoring"), kind) != []
    assert of_kind(render(), *kinds) == []


def test_the_cleanup_runs_only_after_an_uninstall():
    rendered = comparable(render(MESH))
    for key in comparable(build("mesh/uninstall")):
        assert rendered[key]["metadata"]["annotations"]["helm.sh/hook"] == "post-delete"


def test_the_default_image_is_that_of_kustomize_and_of_this_version():
    images = {
        container["image"]
        for objects in (render(), build("gateways/cluster"))
        for thing in of_kind(objects, "Deployment")
        for container in containers(thing)
    }
    assert images == {f"registry.example/kubeletdnat:{__version__}"}


def test_only_wireguard_go_and_openvpn_get_the_tun_device():
    for objects in (render("mesh.enabled=true"), build("gateways/cluster"), build("gateways/control-plane")):
        assert "/dev/net/tun" not in str(objects)
    assert "/dev/net/tun" in str(render("wireguardGo=true"))


def test_everything_lints_and_passes_a_strict_dry_run(api, tmp_path):
    placement = {"nodeSelector": {"pool": "edge"}, "tolerations": [{"key": "edge", "operator": "Exists"}]}
    values = {"gateways": placement, "vpn": placement, "imagePullSecrets": [{"name": "registry"}]}
    values["flags"] = {"max-chain-rules": 10**7, "extra-port": [9100, 9101], "log-debug": False}
    values["env"] = {"GOMEMLIMIT": 400 << 20, "GOMAXPROCS": ""}
    (file := tmp_path / "values.yaml").write_text(yaml.safe_dump(values))
    assert helm("lint", "--strict", CHART, f"--set={EVERYTHING}", f"--values={file}").returncode == 0

    objects = render(EVERYTHING, f"--values={file}", namespace="default")
    dry_run = ["apply", "--server-side", "--dry-run=server", "--validate=strict", "--warnings-as-errors"]
    assert manifests.kubectl(api, objects, *dry_run).stdout.count("(server dry run)") == len(objects)
    for thing in of_kind(objects, "Deployment", "DaemonSet", "Job"):
        pod = thing["spec"]["template"]["spec"]
        assert pod["imagePullSecrets"] == values["imagePullSecrets"]
        assert (pod["nodeSelector"].get("pool") == "edge") == (thing["kind"] != "DaemonSet")
    gateway = comparable(objects)["Deployment", "kubeletdnat-wireguard-gateway"]
    assert containers(gateway)[-1]["env"].items() >= {
        ("KUBELETDNAT_MAX_CHAIN_RULES", "10000000"),
        ("GOMEMLIMIT", "419430400"),
        ("KUBELETDNAT_EXTRA_PORT", "9100,9101"),
        ("KUBELETDNAT_LOG_DEBUG", "false"),
        ("KUBELETDNAT_MEMBER_NAMESPACE", "default"),
    }


def test_a_flag_for_one_kind_of_pod_stays_there_and_wins():
    values = "mesh.enabled=true,flags.log-debug=true,mesh.flags.log-debug=false,mesh.flags.endpoint=auto"
    objects = comparable(render(values))
    agent = containers(objects["DaemonSet", "kubeletdnat-node"])[-1]["env"]
    gateway = containers(objects["Deployment", "kubeletdnat-wireguard-gateway"])[-1]["env"]
    assert (agent["KUBELETDNAT_LOG_DEBUG"], agent["KUBELETDNAT_ENDPOINT"]) == ("false", "auto")
    assert (gateway["KUBELETDNAT_LOG_DEBUG"], gateway.get("KUBELETDNAT_ENDPOINT")) == ("true", None)


def test_private_any_and_what_the_kubelet_fills_in_reach_the_pod():
    values = "remoteNetworks={private},flags.allowed-port=any,flags.route=$(NETWORK)"
    gateway = comparable(render(values))["Deployment", "kubeletdnat-wireguard-gateway"]
    assert containers(gateway)[-1]["env"].items() >= {
        ("KUBELETDNAT_REMOTE_NETWORK", "private"),
        ("KUBELETDNAT_ALLOWED_PORT", "any"),
        ("KUBELETDNAT_ROUTE", "$(NETWORK)"),
    }


@pytest.mark.parametrize("tag", [20261226, "0.1.0@sha256:" + "ab" * 32])
def test_a_tag_may_be_a_number_or_have_a_digest(tmp_path, tag):
    image = {"repository": "registry.example:5000/kubeletdnat", "tag": tag}
    (file := tmp_path / "values.yaml").write_text(yaml.safe_dump({"image": image}))
    (gateway,) = of_kind(render("", f"--values={file}"), "Deployment")
    assert {each["image"] for each in containers(gateway)} == {f"{image['repository']}:{tag}"}


def test_the_token_and_its_rights_follow_a_renamed_account(tmp_path):
    part = manifests.edited(tmp_path / "copy", "gateways/cluster", {}, ["service-checks"])
    (overlay := tmp_path / "overlay").mkdir()
    own = {"resources": [os.path.relpath(part, overlay)], "namePrefix": "my-", "namespace": "tunnel"}
    (overlay / "kustomization.yaml").write_text(yaml.safe_dump(own))
    objects = build(overlay)

    (secret,) = of_kind(objects, "Secret")
    name = secret["metadata"]["annotations"]["kubernetes.io/service-account.name"]
    assert name == "my-kubeletdnat-control-plane"
    account = {"kind": "ServiceAccount", "name": name, "namespace": "tunnel"}
    roles = {each["roleRef"]["name"] for each in objects if account in each.get("subjects", [])}
    assert roles == {f"my-kubeletdnat-{role}" for role in ("control-plane", "member", "service-checks")}


@pytest.mark.parametrize("key", ["flags", "env", "remoteNetworks", "imagePullSecrets"])
def test_a_key_whose_entries_are_commented_out_is_empty(tmp_path, key):
    (file := tmp_path / "values.yaml").write_text(f"{key}:\n  # on-clash: reassign\n")
    assert render("", f"--values={file}") == render()


@pytest.mark.parametrize(
    ("argument", "complaint"),
    [
        ("--set=remoteNetwork={10.96.0.0/12}", "'remoteNetwork' not allowed"),
        ("--set=remoteNetworks=10.96.0.0/12", "'/remoteNetworks': got string, want array"),
        ("--set=remoteNetworks={10.96.0.0}", '--remote-network "10.96.0.0" is not private or a CIDR'),
        ("--set=nodeAccessNetworks={10.254.0.0/99}", '"10.254.0.0/99" is not a CIDR'),
        ("--set=flags.on-clash=reasign", '--on-clash "reasign" is not report or reassign'),
        ("--set=vpn.enabled=true,vpn.flags.mtu=70000", '--mtu "70000" is not'),
        ("--set=env.KUBELETDNAT_MEMBER_TTL=5", '--member-ttl "5" is not a duration'),
        ("--set=mesh.enabled=true,mesh.flags.endpoint=0.0.0.0", "that another host can reach"),
        ("--set=flags.endpoint=auto", "takes no --endpoint"),
        ("--set=gateways.replicas=0", "'/gateways/replicas'"),
        ("--set=mesh.enable=true", "'enable' not allowed"),
        ("--set=flags.ON_CLASH=report", "ON_CLASH"),
        ("--set=mesh.flags.on-clsh=report", "on-clsh"),
        ("--set=gateways.flags.events=true", "Set controlPlane.events"),
        ("--set=image.repository=registry.example/kubeletdnat:0.1.0", "'/image/repository'"),
        ("--set=image.tag=sha256:abcd", "'/image/tag'"),
        (f"--set={MESH},remoteNetworks={{172.25.8.0/24}}", "Take it out of remoteNetworks"),
        ("--set=flags.remote-network=10.96.0.0/12", "Set remoteNetworks"),
        ("--set=flags.role=node", "The chart decides flags.role"),
        ("--set=flags.egress-socket=/run/a", "is for the control plane's sidecar"),
        ("--set=gateways.hostNetwork=true,mesh.enabled=true", "cannot go with mesh.enabled"),
        ("--set=gateways.enabled=false", "Set at least one"),
        ("--set=mesh.clusterCIDRs={10.244.0.0/16}", "needs mesh.enabled"),
        ("--namespace=kube-system", "a namespace of its own"),
    ],
)
def test_bad_values_are_refused(argument, complaint):
    result = helm("template", "any", CHART, argument)
    assert (result.returncode, result.stdout) == (1, "")
    assert complaint in result.stderr
