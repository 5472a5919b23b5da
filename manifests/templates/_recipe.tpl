{{/* What the component `egress` and the platforms' examples share. */}}

{{/* An init container that keeps running. Takes the root, its `image`, its `env` as text, and two ports. */}}
{{- define "recipe.sidecar" -}}
name: kubeletdnat
image: {{ .image }}
# So it starts before the API server, and ends after it.
restartPolicy: Always
args: [run, --kubeconfig=/etc/kubeletdnat/kubeconfig, --egress-socket=/run/kubeletdnat/egress.sock]
env:
  {{- trim .env | nindent 2 }}
  # The API server in this pod. Its Service has no endpoint until the sidecar is ready.
  - {name: KUBELETDNAT_MASTER, value: "https://127.0.0.1:{{ .apiPort }}"}
  - {name: KUBELETDNAT_TLS_SERVER_NAME, value: kubernetes.default.svc}
  # When the sidecar ends, there is no API server left to take back its Lease.
  - {name: KUBELETDNAT_MEMBER_TTL, value: 30s}
  {{- include "kubeletdnat.readyTimeout" . | nindent 2 }}
  - {name: KUBELETDNAT_PROBE_PERIOD, value: 5m}
ports:
  - {name: dnat-metrics, containerPort: {{ .port }}}
{{ include "kubeletdnat.container" .root }}
{{ include "kubeletdnat.mounts" (list "kubeletdnat-kubeconfig" "kubeletdnat-egress" "tun") }}
{{- end }}

{{/* The same in an example. Takes the root, the two ports, and optionally more `env`. */}}
{{- define "recipe.container" -}}
{{- $image := printf "&image %s:%s" .root.Values.image.repository .root.Chart.AppVersion }}
{{- $env := `
- {name: KUBELETDNAT_INSTALL_GATEWAYS, value: *image}
- {name: KUBELETDNAT_ENDPOINT, value: "tunnel.example.com:7838"}
` -}}
{{ include "recipe.sidecar" (dict "root" .root "image" $image "env" (print $env (trim (.env | default ""))) "port" .port "apiPort" .apiPort) }}
{{- end }}

{{/* Takes the `secret` and `key` of the admin kubeconfig, and whether it `comesLate`. */}}
{{- define "recipe.volumes" -}}
- name: kubeletdnat-kubeconfig
  secret:
    secretName: {{ .secret }}
    items: [{key: {{ .key }}, path: kubeconfig}]
    {{- if .comesLate }}
    # The platform makes it once the API server runs.
    optional: true
    {{- end }}
- {{ include "kubeletdnat.volume" "kubeletdnat-egress" | indent 2 | trim }}
# For a kernel without WireGuard.
- {{ include "kubeletdnat.volume" "tun" | indent 2 | trim }}
{{- end }}

{{/* What the API server gets. */}}
{{- define "recipe.selector" -}}
/run/kubeletdnat/egress.sock.yaml
{{- end }}

{{- define "recipe.mount" -}}
{name: kubeletdnat-egress, mountPath: /run/kubeletdnat, readOnly: true}
{{- end }}

{{- define "recipe.howToUse" -}}
# Once for the seed, change the image, and tunnel.example.com to the router's address.
# For each tenant, replace my-tenant with its name. docs/platforms.md has the rest.
{{- end }}

{{/* Takes the lines of its selector. */}}
{{- define "recipe.tenantsService" -}}
apiVersion: v1
kind: Service
metadata:
  name: my-tenant-wireguard
  labels:
    app.kubernetes.io/name: kubeletdnat
  annotations:
    external-dns.alpha.kubernetes.io/hostname: my-tenant.tunnel.example.com
{{ include "recipe.serviceSpec" . }}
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
