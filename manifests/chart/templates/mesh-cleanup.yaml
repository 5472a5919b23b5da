{{- /*
An agent leaves its rules when it stops, so that an update costs no traffic. These hooks remove them after an
uninstall, or after the upgrade that turns the mesh off. A gateway needs none: all that it writes goes with its pod.
*/}}
{{- $hook := "" }}
{{- if .Values.mesh.enabled }}
  {{- $hook = "post-delete" }}
{{- else if lookup "apps/v1" "DaemonSet" .Release.Namespace "kubeletdnat-node" }}
  {{- $hook = "post-upgrade" }}
{{- end }}
{{- if $hook }}
{{- $name := "kubeletdnat-cleanup" }}
{{- $annotations := dict "helm.sh/hook" $hook "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
{{- $volumes := list "kubeletdnat-run" "key" }}
{{ include "kubeletdnat.account" (dict "root" . "name" $name "annotations" $annotations) }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  annotations: {{- merge (dict "helm.sh/hook-weight" "1") $annotations | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: {{ $name }}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: {{ $name }}
    spec:
      serviceAccountName: {{ $name }}
      terminationGracePeriodSeconds: 1
      {{- include "kubeletdnat.anyNode" . | nindent 6 }}
      initContainers:
        - name: kubeletdnat
          {{- include "kubeletdnat.image" . | nindent 10 }}
          args: [cleanup, --role=node, --purge]
          env: {{- include "kubeletdnat.env" (dict "root" . "kind" "mesh") | trim | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          # NET_RAW is for rules that were left in iptables-legacy.
          {{- include "kubeletdnat.confined" (list "NET_ADMIN" "NET_RAW") | nindent 10 }}
          {{- include "kubeletdnat.mounts" $volumes | nindent 10 }}
      # So the pod is ready once its node is clean.
      containers:
        - name: done
          {{- include "kubeletdnat.image" . | nindent 10 }}
          command: [sleep, infinity]
          # The agent's port keeps this pod off a node until the agent, which would put everything back, has gone.
          # Anti-affinity could hold up the next agent for five minutes (kubernetes/kubernetes#134393).
          ports:
            - containerPort: 7839
          {{- include "kubeletdnat.unprivileged" . | nindent 10 }}
      {{- include "kubeletdnat.volumes" $volumes | nindent 6 }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  annotations: {{- merge (dict "helm.sh/hook-weight" "2") $annotations | toYaml | nindent 4 }}
spec:
  backoffLimit: 0
  template:
    spec:
      serviceAccountName: {{ $name }}
      restartPolicy: Never
      {{- /* In the host's network, since the mesh may have carried the pods'. It goes where a gateway may. */}}
      hostNetwork: true
      {{- include "kubeletdnat.placement" (merge (dict "root" .) .Values.gateways) | nindent 6 }}
      containers:
        - name: wait
          {{- include "kubeletdnat.image" . | nindent 10 }}
          command:
            - /opt/kubeletdnat/bin/python
            - -c
            - {{ .Files.Get "files/await_cleanup.py" | toYaml | indent 12 | trim }}
            - {{ .Release.Namespace | quote }}
            - {{ .Values.mesh.cleanupSeconds | int64 | quote }}
          terminationMessagePolicy: FallbackToLogsOnError
          {{- include "kubeletdnat.unprivileged" . | nindent 10 }}
{{- end }}
