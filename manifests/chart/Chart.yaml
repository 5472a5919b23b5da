apiVersion: v2
name: kubeletdnat
description: The hosted cluster's end of the tunnel by which its control plane reaches kubelets, webhooks and pods
type: application
version: 0.2.0
appVersion: 0.2.0
# For the admission policies.
kubeVersion: ">=1.30.0-0"
