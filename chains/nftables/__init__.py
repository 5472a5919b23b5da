"""The nftables backend: a table of our own, with fixed rules, and the translations in maps."""
