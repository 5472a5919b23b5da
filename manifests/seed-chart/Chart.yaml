apiVersion: v2
name: kubeletdnat-seed
description: One UDP address at which the gateways of every tenant reach their control planes in this seed
type: application
version: 0.2.0
appVersion: 0.2.0
# For the sleep before a router ends.
kubeVersion: ">=1.30.0-0"
