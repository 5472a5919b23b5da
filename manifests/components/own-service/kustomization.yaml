# A UDP balancer for this control plane alone, in a seed with no router. It leads to every labelled pod of the
# namespace, so keep to one control plane there.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - service.yaml
