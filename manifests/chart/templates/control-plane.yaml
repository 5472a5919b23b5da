{{- $roles := dict "control-plane" true "member" (or .Values.gateways.enabled .Values.mesh.enabled) }}
{{- $_ := set $roles "service-checks" .Values.controlPlane.serviceChecks }}
{{- $_ := set $roles "events" .Values.controlPlane.events }}
{{- $account := .Values.controlPlane.token | ternary "kubeletdnat-control-plane" "" }}
{{- $holders := dict "root" . "user" "kubeletdnat" "account" $account }}
{{- range $role, $isGranted := $roles }}
{{- if $isGranted }}
{{- include "kubeletdnat.roles" (merge (dict "name" (print "kubeletdnat-" $role)) $holders) }}
{{- end }}
{{- end }}
{{- if $roles.member }}
---
{{ .Files.Get "files/member-admission.yaml" }}
{{- end }}
{{- if .Values.controlPlane.token }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kubeletdnat-control-plane
  namespace: {{ .Release.Namespace | quote }}
automountServiceAccountToken: false
---
# No kubelet of this cluster runs the sidecar, so nothing could renew a token that expires.
apiVersion: v1
kind: Secret
metadata:
  name: kubeletdnat-control-plane
  namespace: {{ .Release.Namespace | quote }}
  annotations:
    kubernetes.io/service-account.name: kubeletdnat-control-plane
type: kubernetes.io/service-account-token
{{- end }}
