"""The iptables backend, for both variants: read with iptables-save, write with iptables-restore."""
