{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kubeletdnat-router
  namespace: {{ .Release.Namespace | quote }}
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: kubeletdnat-router
  policyTypes: [Ingress, Egress]
  ingress:
    # Gateways, and the balancer's checks.
    - ports:
        - {protocol: UDP, port: 7838}
        - {protocol: TCP, port: 7838}
    - from:
        - namespaceSelector: {}
      ports:
        - {protocol: TCP, port: 8090}
  egress:
    # Each replica's WireGuard, and its key.
    - to:
        - namespaceSelector: {}
          podSelector:
            matchLabels:
              kubeletdnat.io/run: "true"
      ports:
        - {protocol: UDP}
        - {protocol: TCP, port: dnat-metrics}
    # No selector can name the API server, and some clouds give pods its name in place of its address.
    - ports:
        {{- range .Values.networkPolicy.apiPorts }}
        - {protocol: TCP, port: {{ . }}}
        {{- end }}
        - {protocol: UDP, port: 53}
{{- end }}
