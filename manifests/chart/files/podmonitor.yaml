apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: kubeletdnat
spec:
  namespaceSelector:
    any: true
  selector:
    matchLabels:
      kubeletdnat.io/run: "true"
  podMetricsEndpoints:
    - port: dnat-metrics
      path: /metrics
      interval: 30s
      relabelings:
        # The alerts and the dashboard select by this.
        - targetLabel: job
          replacement: kubeletdnat
        # As `kubeletdnat fleet` names it: the namespace, and the workload if there is one.
        - targetLabel: control_plane
          sourceLabels: [__meta_kubernetes_namespace]
        - targetLabel: control_plane
          sourceLabels: [__meta_kubernetes_namespace, __meta_kubernetes_pod_controller_name]
          separator: /
          regex: (.+/.+)
        - targetLabel: control_plane
          sourceLabels: [control_plane, __meta_kubernetes_pod_label_pod_template_hash]
          regex: (.+/.+)-[^-]+;.+
        - targetLabel: part
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_name]
          regex: kubeletdnat-(router|gateway|wireguard-gateway|node)
