{{- if .Values.vpn.enabled }}
{{- $name := "kubeletdnat-gateway" }}
{{- $pod := dict "root" . "kind" "vpn" }}
{{ include "kubeletdnat.account" (dict "root" . "name" $name) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    kubeletdnat.io/run: "true"
    kubeletdnat.io/openvpn: "true"
spec:
  # The VPN server routes the access network to one client.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: {{ $name }}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: {{ $name }}
        kubeletdnat.io/run: "true"
      annotations:
        kubectl.kubernetes.io/default-container: kubeletdnat
        cluster-autoscaler.kubernetes.io/safe-to-evict: "true"
    spec:
      serviceAccountName: {{ $name }}
      priorityClassName: system-cluster-critical
      {{- include "kubeletdnat.placement" (merge (dict "root" .) .Values.vpn) | nindent 6 }}
      {{- include "kubeletdnat.forwardingForIPv6" $pod | nindent 6 }}
      containers:
        - name: kubeletdnat
          {{- include "kubeletdnat.image" . | nindent 10 }}
          {{- include "kubeletdnat.container" . | nindent 10 }}
          args: [run, --role=gateway]
          env: {{- include "kubeletdnat.env" $pod | trim | nindent 12 }}
          ports:
            - name: dnat-metrics
              containerPort: 8090
        - name: vpn
          {{- include "kubeletdnat.image" . | nindent 10 }}
          {{- include "kubeletdnat.openvpn" . | nindent 10 }}
          {{- include "kubeletdnat.mounts" (list "tun" "vpn-client") | nindent 10 }}
      {{- include "kubeletdnat.volumes" (list "tun") | nindent 6 }}
        - name: vpn-client
          secret:
            secretName: {{ .Values.vpn.secretName | quote }}
{{- end }}
