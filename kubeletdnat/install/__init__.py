"""The gateways' objects in the hosted cluster: installing them, and keeping their pods on good nodes."""
