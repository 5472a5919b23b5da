{{- $env := `
# Edit: apiPort, which k0s dials at the pod's own address. Then kine's MySQL, PostgreSQL and NATS.
- {name: KUBELETDNAT_KEEP_LOCAL, value: ":30443,:3306,:5432,:4222,:6222"}
# Edit: apiPort.
- {name: KUBELETDNAT_MASTER, value: "https://127.0.0.1:30443"}
# k0smotron's spec.monitoring takes 8090.
- {name: KUBELETDNAT_METRICS_ADDRESS, value: ":8091"}
` -}}
# A k0smotron control plane with kubeletdnat in place of Konnectivity. Follow docs/platforms.md: the Secret
# kubeletdnat-kubeconfig must exist first.
{{ include "recipe.service" (list "app: k0smotron" "cluster: hosted # Edit: the Cluster's name") }}
---
apiVersion: k0smotron.io/v1beta2
kind: Cluster
metadata:
  name: hosted
  annotations:
    # Raise this with each change of the flags or the patch. Neither replaces the pods by itself.
    revision: "1"
spec:
  version: v1.34.3-k0s.0
  replicas: 3
  service:
    type: LoadBalancer
    # The API server has this port inside the pod too.
    apiPort: 30443
  controlPlaneFlags:
    - --disable-components=konnectivity-server
  patches:
    - target: {kind: StatefulSet, component: control-plane}
      patch:
        # A strategic patch would put the sidecar first, where k0smotron looks for k0s.
        type: json
        content: |
          - op: add
            path: /spec/template/metadata/labels/kubeletdnat.io~1run
            value: "true"
          - op: add
            path: /spec/template/spec/containers/-
            value:
              {{- include "recipe.sidecar" (dict "root" . "port" 8091 "env" $env) | nindent 14 }}
          # Without this, the API server's first calls to a webhook would enter the seed.
          - op: add
            path: /spec/template/spec/initContainers/-
            value:
              {{- include "recipe.prepare" . | nindent 14 }}
          - op: add
            path: /spec/template/spec/volumes/-
            value:
              {{- include "kubeletdnat.volume" "kubeletdnat-kubeconfig" | nindent 14 }}
          - op: add
            path: /spec/template/spec/volumes/-
            value:
              {{- include "kubeletdnat.volume" "kubeletdnat-run" | nindent 14 }}
