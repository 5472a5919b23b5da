{{/* The flags of one `kind` of pod (gateways, mesh or vpn), as a JSON object of texts. */}}
{{- define "kubeletdnat.flags" -}}
{{- $values := .root.Values }}
{{- $flags := dict "node-access-network" $values.nodeAccessNetworks }}
{{- range list $values.flags (get $values .kind).flags }}
  {{- range $name, $value := . }}{{ $_ := set $flags $name $value }}{{ end }}
{{- end }}
{{- if ne .kind "mesh" }}
  {{- $_ := set $flags "remote-network" $values.remoteNetworks }}
{{- end }}
{{- if ne .kind "vpn" }}
  {{- $_ := set $flags "wireguard" true }}
  {{- $_ := set $flags "member-namespace" .root.Release.Namespace }}
  {{- $_ := set $flags "cluster-cidr" $values.mesh.clusterCIDRs }}
{{- end }}
{{- $texts := dict }}
{{- range $name, $value := $flags }}
  {{- /* A number from a file is a float, and a large one would get an exponent. */}}
  {{- with kindIs "float64" $value | ternary (int64 $value) $value | join "," }}{{ $_ := set $texts $name . }}{{ end }}
{{- end }}
{{- toJson $texts }}
{{- end }}

{{- define "kubeletdnat.env" -}}
{{- range $name, $text := include "kubeletdnat.flags" . | fromJson }}
- name: KUBELETDNAT_{{ $name | upper | replace "-" "_" }}
  value: {{ quote $text }}
{{- end }}
{{- range $name, $value := .root.Values.env }}
- name: {{ quote $name }}
  value: {{ kindIs "float64" $value | ternary (int64 $value) $value | quote }}
{{- end }}
{{- if eq .kind "mesh" }}
- name: NODE_NAME
  valueFrom:
    fieldRef:
      fieldPath: spec.nodeName
{{- end }}
{{- end }}

{{- define "kubeletdnat.unprivileged" -}}
securityContext:
  runAsUser: 65534
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end }}

{{/*
/proc/sys is read-only in any container but a privileged one, and a kubelet refuses these settings in
securityContext.sysctls unless it was told to allow them. They belong to this pod alone.
*/}}
{{- define "kubeletdnat.forwarding" -}}
command:
  - sh
  - -ec
  - |
    echo 1 > /proc/sys/net/ipv4/ip_forward
    case "$KUBELETDNAT_NODE_ACCESS_NETWORK $KUBELETDNAT_ROUTE $KUBELETDNAT_REMOTE_NETWORK $KUBELETDNAT_CLUSTER_CIDR" in
        *:*) echo 1 > /proc/sys/net/ipv6/conf/all/forwarding
    esac
resources:
  requests:
    cpu: 10m
    memory: 16Mi
securityContext:
  privileged: true
  readOnlyRootFilesystem: true
{{- end }}

{{/* Takes a pod's root and kind. In IPv4 a gateway needs no help. */}}
{{- define "kubeletdnat.forwardingForIPv6" -}}
{{- $flags := include "kubeletdnat.flags" . | fromJson }}
{{- $networks := list }}
{{- range list "node-access-network" "route" "remote-network" "cluster-cidr" }}
  {{- $variable := print "KUBELETDNAT_" (upper . | replace "-" "_") }}
  {{- $networks = concat $networks (list (get $flags .) (get ($.root.Values.env | default dict) $variable)) }}
{{- end }}
{{- if contains ":" (join "," $networks) -}}
initContainers:
  - name: forwarding
    {{- include "kubeletdnat.image" .root | nindent 4 }}
    {{- include "kubeletdnat.forwarding" . | nindent 4 }}
    env: {{- include "kubeletdnat.env" . | trim | nindent 6 }}
{{- end }}
{{- end }}

{{- define "kubeletdnat.openvpn" -}}
command: [openvpn, --cd, /etc/vpn, --config, client.conf, --dev, tun0, --tmp-dir, /dev/shm]
resources:
  requests:
    cpu: 10m
    memory: 16Mi
{{ include "kubeletdnat.confined" (list "NET_ADMIN") }}
{{- end }}

{{/* A tainted or unready node is the one whose logs are wanted. */}}
{{- define "kubeletdnat.anyNode" -}}
hostNetwork: true
{{ include "kubeletdnat.placement" (dict "root" . "tolerations" (list (dict "operator" "Exists"))) }}
{{- end }}

{{- define "kubeletdnat.volumeTable" -}}
# For wireguard-go's socket and the lock of iptables-legacy. Without it, the image keeps those in /dev/shm.
kubeletdnat-run: {mount: {mountPath: /run}, source: {emptyDir: {medium: Memory, sizeLimit: 1Mi}}}
kubeletdnat-kubeconfig:
  mount: {mountPath: /etc/kubeletdnat, readOnly: true}
  source: {secret: {secretName: kubeletdnat-kubeconfig}}
vpn-client: {mount: {mountPath: /etc/vpn, readOnly: true}, source: {secret: {secretName: vpn-client}}}
kubeletdnat-egress: {mount: {mountPath: /run/kubeletdnat}, source: {emptyDir: {medium: Memory, sizeLimit: 1Mi}}}
tun: {mount: {mountPath: /dev/net/tun}, source: {hostPath: {path: /dev/net/tun, type: CharDevice}}}
key: {mount: {mountPath: /var/lib/kubeletdnat}, source: {hostPath: {path: /var/lib/kubeletdnat, type: DirectoryOrCreate}}}
{{- end }}

{{- define "kubeletdnat.volume" -}}
name: {{ . }}
{{ index (include "kubeletdnat.volumeTable" . | fromYaml) . "source" | toYaml }}
{{- end }}

{{/* These two take a list of names from the table. An empty name is left out. */}}
{{- define "kubeletdnat.mounts" -}}
volumeMounts:
{{- range compact . }}
  - name: {{ . }}
    {{- index (include "kubeletdnat.volumeTable" . | fromYaml) . "mount" | toYaml | nindent 4 }}
{{- end }}
{{- end }}

{{- define "kubeletdnat.volumes" -}}
volumes:
{{- range compact . }}
  - {{ include "kubeletdnat.volume" . | indent 4 | trim }}
{{- end }}
{{- end }}
