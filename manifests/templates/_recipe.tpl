{{/* What the platforms' examples share. Anchors let a user edit both containers in one place. */}}

{{/* Takes the root, the `port` of the metrics, and the platform's own `env` as text. */}}
{{- define "recipe.sidecar" -}}
name: kubeletdnat
image: &image {{ .root.Values.image.repository }}:{{ .root.Chart.AppVersion }} # Edit
env: &env
  # Edit: the address or name of the Service kubeletdnat-wireguard, as the hosted cluster reaches it.
  - {name: KUBELETDNAT_ENDPOINT, value: "192.0.2.2:7838"}
  # Edit: the hosted cluster's pods, Services and nodes, as the gateways have them.
  - {name: KUBELETDNAT_REMOTE_NETWORK, value: "10.244.0.0/16,10.96.0.0/12,10.1.0.0/16"}
  {{- trim .env | nindent 2 }}
  - {name: KUBELETDNAT_NODE_ACCESS_NETWORK, value: {{ join "," .root.Values.nodeAccessNetworks }}}
  - {name: KUBELETDNAT_WIREGUARD, value: "true"}
  - {name: KUBELETDNAT_MEMBER_NAMESPACE, value: kubeletdnat}
  {{- include "kubeletdnat.readyTimeout" . | nindent 2 }}
  - {name: KUBELETDNAT_PROBE_PERIOD, value: 5m}
{{ include "kubeletdnat.sidecar" .port }}
{{ include "kubeletdnat.container" .root | replace "securityContext:" "securityContext: &securityContext" }}
{{ include "kubeletdnat.draining" . }}
{{ include "kubeletdnat.mounts" (list "kubeletdnat-kubeconfig" "kubeletdnat-run") | replace "volumeMounts:" "volumeMounts: &volumeMounts" }}
{{- end }}

{{- define "recipe.prepare" -}}
name: kubeletdnat-prepare
image: *image
env: *env
{{ include "kubeletdnat.once" "prepare" }}
securityContext: *securityContext
volumeMounts: *volumeMounts
{{- end }}

{{/* Takes more lines for the selector. */}}
{{- define "recipe.service" -}}
apiVersion: v1
kind: Service
metadata:
  name: kubeletdnat-wireguard
  labels:
    app.kubernetes.io/name: kubeletdnat
{{ include "recipe.serviceSpec" . }}
{{- end }}

{{- define "recipe.serviceSpec" -}}
spec:
  type: LoadBalancer
  # So a replica is found before it is ready.
  publishNotReadyAddresses: true
  # A gateway tries new UDP flows until it has found each replica. Affinity would send them all to one.
  sessionAffinity: None
  selector:
    {{- range . }}
    {{ . }}
    {{- end }}
    kubeletdnat.io/run: "true"
  ports:
    - {name: wireguard, protocol: UDP, port: 7838}
{{- end }}
