{{- $env := `
# What kine dials: MySQL, PostgreSQL or NATS. Edit it if your DataStore has another port, other than 2379.
- {name: KUBELETDNAT_KEEP_LOCAL, value: ":3306,:5432,:4222"}
` -}}
# A Kamaji control plane with kubeletdnat in place of Konnectivity. Follow docs/platforms.md: the Secret
# kubeletdnat-kubeconfig must exist first.
{{ include "recipe.service" (list "kamaji.clastix.io/name: hosted # Edit: the TenantControlPlane's name") }}
---
apiVersion: kamaji.clastix.io/v1alpha1
kind: TenantControlPlane
metadata:
  name: hosted
spec:
  kubernetes:
    version: v1.34.1
    kubelet:
      # The seed cannot resolve a node's name.
      preferredAddressTypes: [InternalIP, ExternalIP, Hostname]
  networkProfile:
    # The sidecar's kubeconfig names this port. For another, set KUBELETDNAT_MASTER.
    port: 6443
  # No konnectivity.
  addons:
    coreDNS: {}
    kubeProxy: {}
  controlPlane:
    service:
      serviceType: LoadBalancer
    deployment:
      replicas: 2
      podAdditionalMetadata:
        labels:
          kubeletdnat.io/run: "true"
        annotations:
          # Kamaji puts additional containers first.
          kubectl.kubernetes.io/default-container: kube-apiserver
      additionalContainers:
        - {{ include "recipe.sidecar" (dict "root" . "port" 8090 "env" $env) | indent 10 | trim }}
      # Without this, the API server's first calls to a webhook would enter the seed.
      additionalInitContainers:
        - {{ include "recipe.prepare" . | indent 10 | trim }}
      additionalVolumes:
        - {{ include "kubeletdnat.volume" "kubeletdnat-kubeconfig" | indent 10 | trim }}
        - {{ include "kubeletdnat.volume" "kubeletdnat-run" | indent 10 | trim }}
