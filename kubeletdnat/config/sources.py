"""Gathering a `Config` from the command line and the environment. The command line wins."""

import argparse
import dataclasses
import re
import socket
from collections.abc import Mapping
from ipaddress import ip_network
from typing import Any

from kubeletdnat.config import PREFIX, Config, Flag, remote, values
from kubeletdnat.errors import InputError

FLAGS: dict[str, Flag] = {
    field.name: field.metadata["flag"] for field in dataclasses.fields(Config) if field.metadata
}

# The help text has a heading above each of these flags.
_HEADINGS = {
    "kubeconfig": "where Nodes come from",
    "role": "role and mapping",
    "remote_networks": "remote networks",
    "egress_socket": "one container",
    "backend": "netfilter",
    "vpn_interface": "the tunnel",
    "wireguard": "WireGuard",
    "log_format": "logs",
    "metrics_address": "the running sidecar",
}
# Every command accepts the flags under these headings, but they are this one's own.
_OWN_HEADINGS = {"run": "the running sidecar", "prepare": "remote networks"}
# These commands take only the flags that mean something to them.
_OF_THE_SEED = ("kubeconfig", "context", "master", "tls_server_name", "log_format", "log_debug")
_ONLY = {
    "fleet": (*_OF_THE_SEED, "timeout", "output"),
    "router": (
        *_OF_THE_SEED,
        "listen_port",
        "metrics_address",
        "watch_timeout",
        "relist_period",
        "resync_period",
    ),
}

# Kubernetes sets these for each Service in the pod's namespace, and ours are named kubeletdnat-something.
_LINK_NAME = re.compile(
    r".*_(SERVICE_HOST|SERVICE_PORT(_.+)?|PORT_[0-9]+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?)"
)
_LINK_URL = re.compile(r"(tcp|udp|sctp)://")

# For those who name no access network. Both ends derive the same, so this is a stored format.
# The network is reserved and unused, so its route captures nothing. No node should need a flag either.
_DEFAULT_MAPPING = {
    "access_networks": (ip_network("243.0.0.0/8"),),
    "host_bits": 24,
    "on_clash": "reassign",
    "target_types": ("InternalIP", "ExternalIP"),
}

# Unparsed text, by the name of the `Config` field.
Given = dict[str, list[str]]
# Given by the program's name, and by no flag.
AS_KUBERMATIC = "is_kubermatic"


def add_flags(parser: argparse.ArgumentParser, command: str) -> None:
    own_heading = _OWN_HEADINGS.get(command, f"flags of {command}")
    own = parser.add_argument_group(own_heading)  # the help text has the groups in the order of their making
    for attribute, flag in FLAGS.items():
        if heading := _HEADINGS.get(attribute):
            group = own if heading == own_heading or command in _ONLY else parser.add_argument_group(heading)
        if (flag.commands and command not in flag.commands) or attribute not in _ONLY.get(command, FLAGS):
            continue
        names = ["-o", flag.name] if attribute == "output" else [flag.name]
        options: dict[str, Any] = {"action": "append_const", "const": "true"}
        if flag.metavar:
            options = {"action": "append", "metavar": flag.metavar.removesuffix("...")}
        text = flag.help + ("; repeatable" if flag.repeats else "")
        (own if flag.commands else group).add_argument(*names, dest=attribute, help=text, **options)


def split_switches(arguments: list[str]) -> tuple[list[str], Given]:
    """Take out each `--switch=value`, which Go programs accept and argparse does not."""
    switches = {flag.name: attribute for attribute, flag in FLAGS.items() if not flag.metavar}
    rest: list[str] = []
    given: Given = {}
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if equals and name in switches:
            given[switches[name]] = [value]
        else:
            rest.append(argument)
    return rest, given


def build(given: Given, environment: Mapping[str, str]) -> Config:
    """Each value is checked, but not yet how they fit together."""
    settings: dict[str, Any] = {"is_kubermatic": AS_KUBERMATIC in given}
    for attribute, flag in FLAGS.items():
        source, texts = flag.name, given.get(attribute)
        if not texts and is_set(attribute, environment):
            source, texts = flag.variable, [environment[flag.variable]]
        if texts and flag.repeats:
            items = (item.strip() for text in texts for item in text.split(","))
            settings[attribute] = tuple(dict.fromkeys(_parse(flag, source, item) for item in items))
        elif texts:
            settings[attribute] = _parse(flag, source, texts[-1])
    if (role := settings.get("role")) and role.serves_a_seed:
        kept = ("role", *_ONLY["router"], *_ONLY["fleet"])
        return Config(**{name: value for name, value in settings.items() if name in kept})
    if role and role.has_node and "node_name" not in settings:
        settings["node_name"] = _own_node_name(environment)
    settings = _implied(Config(**settings)) | settings
    listed = settings.pop("remote_networks", ())
    config = Config(**settings)
    # A gateway serves control planes while they move from a route to a remote network.
    routed = [each for each in config.routed_networks if config.role.dials or each not in config.routes]
    others = config.access_networks + config.routed_networks
    return dataclasses.replace(config, remote_networks=remote.expand(listed, others, routed))


def _implied(given: Config) -> dict[str, Any]:
    """The defaults that depend on other flags."""
    role, is_unnamed = given.role, not given.access_networks
    # A far end cannot see that its replicas have the socket. It takes being told nothing for that.
    is_for_a_socket = given.egress_socket or (is_unnamed and given.wireguard and not role.dials)
    implied: dict[str, Any] = {"wireguard": True} if given.gateway_image else {}
    if is_unnamed and (is_for_a_socket or given.gateway_image):
        implied |= _DEFAULT_MAPPING
    if is_for_a_socket and not (role.has_node or given.remote_networks):
        implied |= {"remote_networks": (remote.PRIVATE,), "names_remote_networks": False}
    return implied


def is_set(attribute: str, environment: Mapping[str, str]) -> bool:
    name = FLAGS[attribute].variable
    return bool(environment.get(name)) and not _is_service_link(name, environment[name])


def unknown_variables(environment: Mapping[str, str]) -> dict[str, str | None]:
    """Those that look like ours and are not, each with the one that was probably meant."""
    known = {flag.variable.removeprefix(PREFIX) for flag in FLAGS.values()}
    unknown: dict[str, str | None] = {}
    for name, value in sorted(environment.items()):
        is_ours = name.startswith(PREFIX) and name.removeprefix(PREFIX) in known
        if name.upper().startswith(PREFIX) and not (is_ours or _is_service_link(name, value)):
            import difflib  # hardly ever needed

            likely = difflib.get_close_matches(name.upper().removeprefix(PREFIX), known, 1)
            unknown[name] = PREFIX + likely[0] if likely else None
    return unknown


def _is_service_link(name: str, value: str) -> bool:
    """Only its value tells the link of a Service named kubeletdnat-listen from our --listen-port."""
    return bool(_LINK_NAME.fullmatch(name) or (name.endswith("_PORT") and _LINK_URL.match(value)))


def _parse(flag: Flag, source: str, text: str) -> object:
    try:
        return flag.parse(text)
    except ValueError as error:
        raise InputError(f"{source} {text!r} is {error}") from None


def _own_node_name(environment: Mapping[str, str]) -> str:
    source = "NODE_NAME" if environment.get("NODE_NAME") else "the host name"
    name = environment.get("NODE_NAME") or socket.gethostname()
    try:
        return values.object_name(name.strip().lower().replace("_", "-"))
    except ValueError as error:
        raise InputError(f"{source} {name!r} is {error}; pass --node-name") from None
