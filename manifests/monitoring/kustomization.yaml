# For any cluster that runs the Prometheus Operator.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - podmonitor.yaml
  - alerts.yaml
configMapGenerator:
  - name: kubeletdnat-dashboard
    files:
      # Generated from ../chart/files/dashboard.json. JSON has no comments in which to say so.
      - kubeletdnat.json=dashboard.json
    options:
      disableNameSuffixHash: true
      labels:
        grafana_dashboard: "1"

# Values
namespace: monitoring
# What your Prometheus selects monitors and rules by.
labels:
  - pairs:
      release: prometheus
