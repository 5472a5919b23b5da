"""A Node, cut down to the fields that decide its rules."""

import msgspec

# What a mesh member publishes about itself, on its Node or its Lease. These names are a stored format.
KEY_ANNOTATION = "kubeletdnat.io/public-key"
ENDPOINT_ANNOTATION = "kubeletdnat.io/endpoint"
OTHER_ENDPOINTS_ANNOTATION = "kubeletdnat.io/other-endpoints"
PORT_ANNOTATION = "kubeletdnat.io/listen-port"


class NodeAddress(msgspec.Struct, frozen=True, gc=False):
    type: str = ""
    address: str = ""


class Announcement(msgspec.Struct, frozen=True, gc=False):
    """Our annotations, as unchecked text."""

    key: str = msgspec.field(default="", name=KEY_ANNOTATION)
    endpoint: str = msgspec.field(default="", name=ENDPOINT_ANNOTATION)
    port: str = msgspec.field(default="", name=PORT_ANNOTATION)
    other_endpoints: str = msgspec.field(default="", name=OTHER_ENDPOINTS_ANNOTATION)  # only of a replica

    def annotations(self) -> dict[str, str | None]:
        """None stands for no annotation, as in a merge patch."""
        return {name: value or None for name, value in msgspec.to_builtins(self).items()}


SILENT = Announcement()


class Node(msgspec.Struct, frozen=True, gc=False):
    """A heartbeat changes none of these fields, so equal Nodes need no work.

    The text is whatever the node wrote about itself. `plan` checks it.
    """

    name: str
    created: str = ""  # RFC 3339 in UTC, which sorts as text; empty if unknown
    ready: bool = False
    addresses: tuple[NodeAddress, ...] = ()  # InternalIP and ExternalIP entries, in the Node's order
    port: int = 0
    pod_cidrs: tuple[str, ...] = ()
    announcement: Announcement = SILENT
    defect: str = ""  # why the object could not be decoded, if so
    names: tuple[str, ...] = ()  # its host and DNS names, where they are not its own name
