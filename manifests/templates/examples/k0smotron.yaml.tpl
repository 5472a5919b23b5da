{{- $env := `
# k0smotron's spec.monitoring takes 8090.
- {name: KUBELETDNAT_METRICS_ADDRESS, value: ":8091"}
` -}}
# A k0smotron control plane with kubeletdnat in place of Konnectivity.
{{ include "recipe.howToUse" . }}
apiVersion: k0smotron.io/v1beta2
kind: Cluster
metadata:
  name: my-tenant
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
  k0sConfig:
    apiVersion: k0s.k0sproject.io/v1beta1
    kind: ClusterConfig
    spec:
      api:
        extraArgs:
          egress-selector-config-file: {{ include "recipe.selector" . }}
  patches:
    - target: {kind: StatefulSet, component: control-plane}
      patch:
        type: json
        content: |
          - op: add
            path: /spec/template/metadata/labels/kubeletdnat.io~1run
            value: "true"
          - op: add
            path: /spec/template/spec/containers/0/volumeMounts/-
            value: {{ include "recipe.mount" . }}
          - op: add
            path: /spec/template/spec/initContainers/-
            value:
              {{- include "recipe.container" (dict "root" . "port" 8091 "apiPort" 30443 "env" $env) | nindent 14 }}
          {{- range include "recipe.volumes" (dict "secret" "my-tenant-kubeconfig" "key" "value" "comesLate" true) | fromYamlArray }}
          - op: add
            path: /spec/template/spec/volumes/-
            value:
              {{- toYaml . | nindent 14 }}
          {{- end }}
