{{- /* What the schema cannot refuse, or not in plain words. */}}
{{- if has .Release.Namespace (list "kube-system" "kube-node-lease") }}
  {{- fail "Install into a namespace of its own, such as kubeletdnat: the control plane may write every Lease there." }}
{{- end }}
{{- if not (or .Values.gateways.enabled .Values.mesh.enabled .Values.vpn.enabled) }}
  {{- fail "Set at least one of gateways.enabled, mesh.enabled and vpn.enabled." }}
{{- end }}
{{- if and .Values.mesh.clusterCIDRs (not .Values.mesh.enabled) }}
  {{- fail "mesh.clusterCIDRs needs mesh.enabled." }}
{{- end }}
{{- if and .Values.gateways.enabled .Values.gateways.hostNetwork .Values.mesh.enabled }}
  {{- fail "gateways.hostNetwork cannot go with mesh.enabled: a host has room for one of our pods." }}
{{- end }}
{{- $ours := dict "node-access-network" "nodeAccessNetworks" "remote-network" "remoteNetworks" "cluster-cidr" "mesh.clusterCIDRs" }}
{{- $known := .Files.Get "files/flags.yaml" | fromYaml }}
{{- range list .Values.flags .Values.gateways.flags .Values.mesh.flags .Values.vpn.flags }}
{{- range $flag, $_ := . }}
  {{- if not (hasKey $known $flag) }}
    {{- fail (printf "%s is no flag of `kubeletdnat run`. See docs/reference.md." $flag) }}
  {{- else if hasKey $ours $flag }}
    {{- fail (printf "Set %s, and not flags.%s." (get $ours $flag) $flag) }}
  {{- else if eq $flag "events" }}
    {{- fail "The sidecar records the Events. Set controlPlane.events, and not flags.events." }}
  {{- else if has $flag (list "egress-socket" "install-gateways" "gateway-pod") }}
    {{- fail (printf "flags.%s is for the control plane's sidecar." $flag) }}
  {{- else if has $flag (list "role" "wireguard" "member-namespace" "metrics-address" "node-name" "key-file" "nodes") }}
    {{- fail (printf "The chart decides flags.%s." $flag) }}
  {{- end }}
{{- end }}
{{- end }}

{{- $pods := list }}
{{- range $kind, $role := dict "gateways" "gateway" "mesh" "node" "vpn" "gateway" }}
{{- if (get $.Values $kind).enabled }}
  {{- $flags := include "kubeletdnat.flags" (dict "root" $ "kind" $kind) | fromJson }}
  {{- range $flag, $_ := $known }}
    {{- with print "KUBELETDNAT_" (upper $flag | replace "-" "_") | get ($.Values.env | default dict) }}
      {{- $_ := set $flags $flag (kindIs "float64" . | ternary (int64 .) . | toString) }}
    {{- end }}
    {{- /* The kubelet fills these in. */}}
    {{- if contains "$(" (get $flags $flag) }}{{ $_ := unset $flags $flag }}{{ end }}
  {{- end }}
  {{- $pods = append $pods (set $flags "role" $role) }}
  {{- if eq $kind "mesh" }}
    {{- /* The sidecar has the remote networks beside these, even with no gateway. */}}
    {{- $shared := pick $flags "wireguard" "node-access-network" "cluster-cidr" "member-network" }}
    {{- with join "," $.Values.remoteNetworks }}{{ $pods = append $pods (set $shared "remote-network" .) }}{{ end }}
  {{- end }}
{{- end }}
{{- end }}
{{- range $pods }}
  {{- with include "kubeletdnat.problems" (dict "known" $known "flags" .) }}
    {{- fail (trim . | splitList "\n" | uniq | join " ") }}
  {{- end }}
{{- end }}
