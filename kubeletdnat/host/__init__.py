"""The kernel's state other than netfilter: links, routes, sysctls and WireGuard."""
