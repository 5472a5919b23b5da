{{- if .Values.gateways.enabled }}
{{ include "kubeletdnat.account" (dict "root" . "name" "kubeletdnat-wireguard-gateway") }}
---
{{ .Files.Get "files/gateway-admission.yaml" }}
---
{{- $deployment := include "kubeletdnat.gateways" . | fromYaml }}
{{- /* `helm template` sees no namespace either. */}}
{{- if and (lookup "v1" "Namespace" "" "kube-system") (not (lookup "v1" "Node" "" "").items) }}
{{- /*
With no node, --wait would time out. So Helm gets a Deployment of no pods to wait for, and a hook then puts the real
one in its place. The release owns that too.
*/}}
{{- $empty := deepCopy $deployment }}
{{- $_ := set $empty.spec "replicas" 0 }}
{{ toYaml $empty }}
---
{{- $notes := dict "helm.sh/hook" "post-install,post-upgrade,post-rollback" }}
{{- $_ := set $notes "meta.helm.sh/release-name" .Release.Name }}
{{- $_ := set $notes "meta.helm.sh/release-namespace" .Release.Namespace }}
{{- $_ := set $deployment.metadata "annotations" $notes }}
{{- $_ := set $deployment.metadata.labels "app.kubernetes.io/managed-by" "Helm" }}
{{ toYaml $deployment }}
{{- else }}
{{ include "kubeletdnat.gateways" . }}
{{- end }}
{{- end }}

{{- define "kubeletdnat.gateways" -}}
{{- $name := "kubeletdnat-wireguard-gateway" }}
{{- $pod := dict "root" . "kind" "gateways" }}
{{- $isOnHost := .Values.gateways.hostNetwork | default false }}
{{- $volumes := .Values.wireguardGo | ternary (list "tun") list -}}
# Named apart from the VPN's gateway, so that both can run while you move.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    kubeletdnat.io/run: "true"
spec:
  replicas: {{ .Values.gateways.replicas }}
  strategy:
    rollingUpdate:
      {{- /* A host has room for one. */}}
      maxSurge: {{ $isOnHost | ternary 0 1 }}
      maxUnavailable: {{ $isOnHost | ternary 1 0 }}
  # A new gateway's time to find the replicas, before an old one leaves.
  minReadySeconds: 10
  selector:
    matchLabels:
      app.kubernetes.io/name: {{ $name }}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: {{ $name }}
        kubeletdnat.io/run: "true"
      annotations:
        # Or a hostPath, or being in kube-system, would keep its node from a scale-down.
        cluster-autoscaler.kubernetes.io/safe-to-evict: "true"
    spec:
      serviceAccountName: {{ $name }}
      priorityClassName: system-cluster-critical
      {{- $drain := get (include "kubeletdnat.flags" $pod | fromJson) "drain-timeout" }}
      {{- $drain = get (.Values.env | default dict) "KUBELETDNAT_DRAIN_TIMEOUT" | default $drain | default "20s" }}
      {{- $start := toDate "2006" "2000" }}
      # Ten seconds more than --drain-timeout, for the API server.
      terminationGracePeriodSeconds: {{ sub (dateModify (toString $drain) $start | unixEpoch) (unixEpoch $start) | add 10 }}
      {{- $keys := list "CriticalAddonsOnly" "node.cloudprovider.kubernetes.io/uninitialized" }}
      {{- if $isOnHost }}
      hostNetwork: true
      {{- $keys = concat $keys (list "node.kubernetes.io/not-ready" "node.kubernetes.io/network-unavailable") }}
      {{- end }}
      {{- /* The sidecar adds what else a pod needs. Tolerating all would put it back on a node that is being drained. */}}
      {{- $tolerations := .Values.gateways.tolerations }}
      {{- range $keys }}{{ $tolerations = append $tolerations (dict "key" . "operator" "Exists") }}{{ end }}
      {{- include "kubeletdnat.placement" (dict "root" . "nodeSelector" .Values.gateways.nodeSelector "tolerations" $tolerations) | nindent 6 }}
      # Unlike anti-affinity, this leaves room for the surge on two nodes, and for both gateways on one.
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: {{ $name }}
          # Pods that an update is about to remove must not count.
          matchLabelKeys: [pod-template-hash]
      {{- include "kubeletdnat.forwardingForIPv6" $pod | nindent 6 }}
      containers:
        - name: kubeletdnat
          {{- include "kubeletdnat.image" . | nindent 10 }}
          {{- include "kubeletdnat.container" . | nindent 10 }}
          args: [run, --role=gateway{{ if $isOnHost }}, "--metrics-address=:7839"{{ end }}]
          env: {{- include "kubeletdnat.env" $pod | trim | nindent 12 }}
          ports:
            - name: dnat-metrics
              containerPort: {{ $isOnHost | ternary 7839 8090 }}
      {{- with $volumes }}
          {{- include "kubeletdnat.mounts" . | nindent 10 }}
      {{- include "kubeletdnat.volumes" . | nindent 6 }}
      {{- end }}
{{- end }}
