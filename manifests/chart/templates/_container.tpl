{{/* Our container, wherever it runs. ../../templates puts these pieces into the components and the examples. */}}

{{- define "kubeletdnat.image" -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion -}}
image: {{ print .Values.image.repository ":" (kindIs "string" $tag | ternary $tag (int64 $tag)) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Takes the root, and the values that have a nodeSelector and tolerations. */}}
{{- define "kubeletdnat.placement" -}}
nodeSelector: {{- merge (dict "kubernetes.io/os" "linux") (.nodeSelector | default dict) | toYaml | nindent 2 }}
{{- with .tolerations }}
tolerations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .root.Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* What `kubeletdnat run` has in every role. */}}
{{- define "kubeletdnat.container" -}}
resources: {{- toYaml .Values.resources | nindent 2 }}
{{ include "kubeletdnat.confined" (.Values.iptablesLegacy | default false | ternary (list "NET_ADMIN" "NET_RAW") (list "NET_ADMIN")) }}
startupProbe:
  httpGet: {path: /healthz, port: dnat-metrics}
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: 120
readinessProbe:
  httpGet: {path: /readyz, port: dnat-metrics}
  periodSeconds: 2
  timeoutSeconds: 5
  {{- /* An unready sidecar takes its API server out of service, so a slow answer must not count. */}}
  failureThreshold: 30
livenessProbe:
  httpGet: {path: /healthz, port: dnat-metrics}
  periodSeconds: 20
  timeoutSeconds: 5
{{- end }}

{{/* Takes the capabilities. Kubernetes gives them to uid 0 alone. */}}
{{- define "kubeletdnat.confined" -}}
securityContext:
  runAsUser: 0
  runAsNonRoot: false
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    add: {{ toJson . }}
  seccompProfile:
    type: RuntimeDefault
{{- end }}

{{/* What it has besides as a control plane's sidecar. Takes the port of its metrics. */}}
{{- define "kubeletdnat.sidecar" -}}
args: [run, --kubeconfig=/etc/kubeletdnat/kubeconfig]
ports:
  - {name: dnat-metrics, containerPort: {{ . }}}
{{- end }}

{{- define "kubeletdnat.readyTimeout" -}}
# Without our role we would never be ready, and nobody could reach the API server to mend it.
- {name: KUBELETDNAT_READY_TIMEOUT, value: 1m}
{{- end }}

{{- define "kubeletdnat.draining" -}}
# On SIGTERM the sidecar gives up its Lease, and the API server's last requests may still need a webhook.
lifecycle:
  preStop:
    sleep: {seconds: 10}
{{- end }}

{{/* An init container in the seed. Takes its command. */}}
{{- define "kubeletdnat.once" -}}
args: [{{ . }}, --kubeconfig=/etc/kubeletdnat/kubeconfig]
resources:
  requests: {cpu: 10m, memory: 64Mi}
  limits: {memory: 128Mi}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
