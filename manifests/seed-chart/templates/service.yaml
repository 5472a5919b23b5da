{{- with .Values.service }}
{{- $isBalanced := eq .type "LoadBalancer" }}
apiVersion: v1
kind: Service
metadata:
  name: kubeletdnat-router
  namespace: {{ $.Release.Namespace | quote }}
  {{- with .annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .type }}
  {{- range $name, $value := pick . "loadBalancerIP" "loadBalancerClass" }}
  {{- if and $isBalanced $value }}
  {{ $name }}: {{ quote $value }}
  {{- end }}
  {{- end }}
  externalTrafficPolicy: {{ .externalTrafficPolicy | default ($isBalanced | ternary "Local" "Cluster") }}
  ipFamilies: {{ toJson .ipFamilies }}
  ipFamilyPolicy: {{ eq (len .ipFamilies) 1 | ternary "SingleStack" "RequireDualStack" }}
  selector:
    app.kubernetes.io/name: kubeletdnat-router
  ports:
    - name: wireguard
      protocol: UDP
      port: {{ .port }}
      targetPort: 7838
      {{- if not $isBalanced }}
      nodePort: {{ .nodePort }}
      {{- end }}
    {{- if .tcpHealthCheck }}
    {{- /* Another number, since Kubernetes merges a Service's ports by their numbers alone. */}}
    - {name: health, protocol: TCP, port: {{ eq (int .port) 7839 | ternary 7840 7839 }}, targetPort: 7838}
    {{- end }}
{{- end }}
