"""From arguments and environment to a Config."""

import re
from dataclasses import replace
from ipaddress import ip_network
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubeletdnat.cli import kubermatic, parser
from kubeletdnat.config import sources, values
from kubeletdnat.errors import InputError

NETWORK = ["--node-access-network", "10.254.0.0/16"]
SEED_COMMANDS = ["router", "fleet"]
TUNNEL_COMMANDS = [command for command in parser.COMMANDS if command not in SEED_COMMANDS]
MESH = "--wireguard --role node --node-name n"


def configure(arguments, **environment):
    config = sources.build(parser.parse(arguments).given, environment)
    config.check()
    return config


def as_controller(arguments, **environment):
    return sources.build(kubermatic.parse(arguments, environment).given, environment)


def test_the_command_line_beats_the_environment():
    environment = {
        "KUBELETDNAT_CHAIN_NAME": "a",
        "KUBELETDNAT_ROUTE": "10.2.0.0/16",
        "KUBELETDNAT_NO_ROUTES": "1",
    }
    config = configure(["run", *NETWORK, "--route", "10.3.0.0/16", "--no-routes=false"], **environment)
    assert (config.chain_name, config.routes, config.no_routes) == ("a", (ip_network("10.3.0.0/16"),), False)


@pytest.mark.parametrize("command", TUNNEL_COMMANDS)
def test_one_set_of_arguments_serves_every_command_of_a_tunnel(command):
    arguments = [*NETWORK, "--resync-period=1m", "--metrics-address=0", "--timeout=5s", "--log-debug"]
    assert configure([command, *arguments]) == configure(["run", *arguments])


@pytest.mark.parametrize(
    ("text", "seconds"), [("30s", 30), ("1m30s", 90), ("1.5h", 5400), ("250ms", 0.25), ("0", 0)]
)
def test_durations_are_as_in_go(text, seconds):
    assert values.duration(text) == seconds


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--node-access-network 10.253.0.0/16", "one network for each address family"),
        ("--node-access-network fd00::", "not a CIDR"),
        ("--node-access-network ff00::/8", "cannot be routed"),
        ("--route 10.010.0.0/16", "not a CIDR"),
        ("--host-bits 17", "does not fit 10.254.0.0/16"),
        ("--resync-period 30", "not a duration"),
        ("--resync-period 0s", "shorter than"),
        ("--extra-port 0", "from 1 to 65535"),
        ("--chain-name " + "x" * 29, "up to 28"),
        ("--chain-name OUTPUT", "reserved"),
        ('--vpn-interface tun0"', "not an interface name"),
        ("--backend ipvs", "not one of auto"),
        ("--target-address-types Hostname", "not one of InternalIP"),
        ("--metrics-address 8090", "not HOST:PORT"),
        ("--selector a=(", "selector"),
        ("--role node --node-name n", "needs --wireguard"),
        ("--wireguard --role gateway --endpoint auto", "takes no --endpoint"),
        (f"{MESH} --cluster-cidr 10.0.0.0/8", "overlaps --cluster-cidr"),
        (f"{MESH} --cluster-cidr 10.244.0.0/16 --pod-cidr 10.245.0.0/24", "outside --cluster-cidr"),
        (f"{MESH} --endpoint 1.2.3", "not auto"),
        *(
            (f"--wireguard --endpoint {host}", "not an address at which another host can reach us")
            for host in ("0.0.0.0", "[::]:7838", "127.0.0.1:7838", "localhost", "224.0.0.1", "fe80::1")
        ),
        ("--wireguard --endpoint 10.254.0.9:7838", "lies in --node-access-network 10.254.0.0/16"),
        ("--wireguard --endpoint 198.19.0.9", "lies in --member-network"),
        ("--wireguard --endpoint 250.0.0.9 --remote-network private", "lies in the transit network"),
        (f"{MESH} --cluster-cidr 10.244.0.0/16 --endpoint 10.244.0.9", "lies in --cluster-cidr"),
        ("--allowed-port all", "from 1 to 65535, or any"),
        ("--node-access", "unrecognized"),
        ("--exit-code", "unrecognized"),
    ],
)
def test_a_bad_flag_is_named_with_its_fault(flags, complaint):
    with pytest.raises(InputError, match=complaint):
        configure(["run", *NETWORK, *flags.split()])


def test_a_bad_variable_is_named_as_a_variable():
    with pytest.raises(InputError, match="KUBELETDNAT_LOG_DEBUG 'maybe'"):
        configure(["run", *NETWORK], KUBELETDNAT_LOG_DEBUG="maybe")


@pytest.mark.parametrize(
    ("name", "likely"),
    [
        ("KUBELETDNAT_REMOTE_NETWORKS", "KUBELETDNAT_REMOTE_NETWORK"),
        ("KUBELETDNAT_ALLOWED_PORTS", "KUBELETDNAT_ALLOWED_PORT"),
        ("KUBELETDNAT_ALOWED_PORT", "KUBELETDNAT_ALLOWED_PORT"),
        ("kubeletdnat_on-clash", "KUBELETDNAT_ON_CLASH"),
        ("KUBELETDNAT_XYZZY", None),
    ],
)
def test_an_unknown_variable_is_named_with_the_likely_one(name, likely):
    environment = {name: "1", "KUBELETDNAT_SEAL": "true", "HOME": "/"}
    assert sources.unknown_variables(environment) == {name: likely}


@pytest.mark.parametrize("service", ["KUBELETDNAT", "KUBELETDNAT_WIREGUARD", "KUBELETDNAT_LISTEN"])
def test_the_links_of_a_service_are_neither_mistakes_nor_settings(service):
    links = {
        "SERVICE_HOST": "10.96.0.9",
        "SERVICE_PORT": "443",
        "SERVICE_PORT_DNAT_WIREGUARD": "443",
        "PORT": "udp://10.96.0.9:443",
        "PORT_443_UDP": "udp://10.96.0.9:443",
        "PORT_443_UDP_PROTO": "udp",
        "PORT_443_UDP_PORT": "443",
        "PORT_443_UDP_ADDR": "10.96.0.9",
    }
    environment = {f"{service}_{name}": value for name, value in links.items()}
    assert sources.unknown_variables(environment) == {}
    assert configure(["run", *NETWORK], **environment) == configure(["run", *NETWORK])


@given(st.sampled_from(sorted(sources.FLAGS)), st.text() | st.text("0123456789.:/[]smh,"))
def test_any_value_gives_a_config_or_a_clear_error(attribute, text):
    given = {"access_networks": ["10.254.0.0/16"], "node_name": ["n"], attribute: [text]}
    try:
        sources.build(given, {}).check()
    except InputError as error:
        assert "--" in str(error) or "selector" in str(error)  # noqa: PT017


def test_go_flags_take_one_dash_or_two_and_a_value_either_way():
    arguments = (
        "-kubeconfig k --master=https://m -node-access-network=10.254.3.4/16 --chain-name c -log-debug"
    )
    ignored = (
        "-v 2 -logtostderr -alsologtostderr=false -pprof-listen-address= -vpn-interface= -log-format JSON"
        " -legacy_stderr_threshold_behavior -alsologtostderrthreshold INFO"
    )
    config = as_controller([*arguments.split(), *ignored.split()])
    ours = (
        "run --kubeconfig k --master https://m --chain-name c --log-debug --log-format json --backend "
        "iptables --allowed-port any"
    )
    assert config == replace(configure([*ours.split(), *NETWORK]), is_kubermatic=True)


def test_the_controller_refuses_nothing_and_its_defaults_give_way():
    assert (as_controller([]).refuses, configure(["run", *NETWORK]).refuses) == (False, True)
    assert as_controller(["-allowed-port", "10250"]).allowed_ports == (10250,)
    config = as_controller([], KUBELETDNAT_ALLOWED_PORT="10250", KUBELETDNAT_BACKEND="nftables")
    assert (config.allowed_ports, config.backend) == ((10250,), "nftables")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("-nope", "not defined: -nope"),
        ("-master", "needs an argument"),
        ("-log-debug false", "-log-debug=true"),
    ],
)
def test_bad_go_flags_are_refused(arguments, complaint):
    with pytest.raises(InputError, match=complaint):
        kubermatic.translate(arguments.split())


def test_the_manual_lists_every_flag_as_the_help_text_does():
    page = (Path(__file__).parents[2] / "docs/reference.md").read_text()
    documented = re.findall(r"^\| `(--.+?)` \| (.+) \|$", page.replace("\\|", "|"), re.MULTILINE)
    assert documented == [
        (f"{flag.name} {flag.metavar}".strip(), flag.help) for flag in sources.FLAGS.values()
    ]
    assert re.findall(r"^\| `kubeletdnat (\w+)", page, re.MULTILINE) == list(parser.COMMANDS)


def help_sections(command, capsys):
    """The flags under each heading of a command's help text, in order."""
    with pytest.raises(SystemExit):
        parser.parse([command, "--help"])
    sections = re.findall(r"^(\w.*):\n((?:  .*\n)+)", capsys.readouterr().out, re.MULTILINE)
    flags = {heading: re.findall(r"^  (?:-o.*, )?(--[\w-]+)", text, re.M) for heading, text in sections}
    return {heading: names for heading, names in flags.items() if names}


@pytest.mark.parametrize(
    ("command", "heading", "own"),
    [
        ("run", "the running sidecar", ["--metrics-address", "--ready-timeout", "--probe-period"]),
        ("reconcile", "where Nodes come from", ["--kubeconfig"]),
        ("prepare", "remote networks", ["--remote-network", "--keep-local"]),
        ("plan", "flags of plan", ["--output", "--exit-code"]),
        ("render", "flags of render", ["--format"]),
        ("status", "flags of status", ["--output"]),
        ("doctor", "flags of doctor", ["--output"]),
        ("cleanup", "flags of cleanup", ["--purge"]),
    ],
)
def test_help_shows_a_commands_own_flags_first(command, heading, own, capsys):
    first, flags = next(iter(help_sections(command, capsys).items()))
    assert (first, flags[: len(own)]) == (heading, own)


@pytest.mark.parametrize("command", SEED_COMMANDS)
def test_a_seeds_command_shows_and_takes_none_of_a_tunnels_flags(command, capsys):
    (flags,) = help_sections(command, capsys).values()
    assert "--kubeconfig" in flags
    assert NETWORK[0] not in flags
    with pytest.raises(InputError, match="unrecognized arguments: --node-access-network"):
        parser.parse([command, *NETWORK])


@pytest.mark.parametrize("command", TUNNEL_COMMANDS)
def test_help_has_each_shared_flag_under_the_heading_that_the_manual_gives_it(command, capsys):
    page = (Path(__file__).parents[2] / "docs/reference.md").read_text()
    shared = page.partition("\n## Flags\n")[2].partition("### For single commands")[0]
    documented = {
        heading.lower(): re.findall(r"^\| `(--[\w-]+)", table, re.MULTILINE)
        for heading, table in re.findall(r"^### (.*)\n\n((?:\|.*\n)+)", shared, re.MULTILINE)
    }
    shown = help_sections(command, capsys)
    shown.pop(f"flags of {command}", None)
    assert {heading.lower(): flags for heading, flags in shown.items()} == documented
