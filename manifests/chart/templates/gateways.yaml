{{- if .Values.gateways.enabled }}
{{- $name := "kubeletdnat-wireguard-gateway" }}
{{- $pod := dict "root" . "kind" "gateways" }}
{{- $volumes := list "kubeletdnat-run" (.Values.wireguardGo | ternary "tun" "") }}
{{ include "kubeletdnat.account" (dict "root" . "name" $name) }}
---
{{ .Files.Get "files/gateway-admission.yaml" }}
---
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
      maxSurge: 1
      maxUnavailable: 0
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
    spec:
      serviceAccountName: {{ $name }}
      priorityClassName: system-cluster-critical
      {{- $drain := get (include "kubeletdnat.flags" $pod | fromJson) "drain-timeout" }}
      {{- $drain = get (.Values.env | default dict) "KUBELETDNAT_DRAIN_TIMEOUT" | default $drain | default "20s" }}
      {{- $start := toDate "2006" "2000" }}
      # Ten seconds more than --drain-timeout, for the API server.
      terminationGracePeriodSeconds: {{ sub (dateModify (toString $drain) $start | unixEpoch) (unixEpoch $start) | add 10 }}
      {{- include "kubeletdnat.placement" (merge (dict "root" .) .Values.gateways) | nindent 6 }}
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
      initContainers:
        - name: forwarding
          {{- include "kubeletdnat.image" . | nindent 10 }}
          {{- include "kubeletdnat.forwarding" . | nindent 10 }}
          env: {{- include "kubeletdnat.env" $pod | trim | nindent 12 }}
      containers:
        - name: kubeletdnat
          {{- include "kubeletdnat.image" . | nindent 10 }}
          {{- include "kubeletdnat.container" . | nindent 10 }}
          args: [run, --role=gateway]
          env: {{- include "kubeletdnat.env" $pod | trim | nindent 12 }}
          ports:
            - name: dnat-metrics
              containerPort: 8090
          {{- include "kubeletdnat.mounts" $volumes | nindent 10 }}
      {{- include "kubeletdnat.volumes" $volumes | nindent 6 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: {{ $name }}
{{- end }}
