# For the hosted cluster: takes the mesh off each node once its agent has gone. See docs/upgrading.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - cleanup.yaml
namespace: kubeletdnat

# Values
images:
  - name: kubeletdnat
    newName: registry.example/kubeletdnat
    newTag: 0.2.0
