{{- if .Values.mesh.enabled }}
{{- $name := "kubeletdnat-node" }}
{{- $volumes := list "key" (.Values.wireguardGo | ternary "tun" "") }}
{{ include "kubeletdnat.account" (dict "root" . "name" $name) }}
---
{{ .Files.Get "files/node-admission.yaml" }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    kubeletdnat.io/run: "true"
spec:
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
      priorityClassName: system-node-critical
      {{- include "kubeletdnat.anyNode" . | nindent 6 }}
      containers:
        - name: kubeletdnat
          {{- include "kubeletdnat.image" . | nindent 10 }}
          {{- include "kubeletdnat.container" . | nindent 10 }}
          # The node's own address, so that a public one does not serve metrics.
          args: [run, --role=node, "--metrics-address=[$(HOST_IP)]:7839"]
          env:
            {{- include "kubeletdnat.env" (dict "root" . "kind" "mesh") | trim | nindent 12 }}
            - name: HOST_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.hostIP
          ports:
            - name: dnat-metrics
              containerPort: 7839
          {{- include "kubeletdnat.mounts" $volumes | nindent 10 }}
      {{- include "kubeletdnat.volumes" $volumes | nindent 6 }}
{{- end }}
