# A Kamaji control plane with kubeletdnat in place of Konnectivity.
{{ include "recipe.howToUse" . }}
apiVersion: kamaji.clastix.io/v1alpha1
kind: TenantControlPlane
metadata:
  name: my-tenant
spec:
  kubernetes:
    version: v1.34.1
    kubelet:
      preferredAddressTypes: [InternalIP, ExternalIP, Hostname]
  networkProfile:
    port: 6443
  # No konnectivity.
  addons:
    coreDNS: {}
    kubeProxy: {}
  controlPlane:
    service:
      serviceType: LoadBalancer
    deployment:
      replicas: 2
      podAdditionalMetadata:
        labels:
          kubeletdnat.io/run: "true"
      extraArgs:
        apiServer:
          - --egress-selector-config-file={{ include "recipe.selector" . }}
      additionalVolumeMounts:
        apiServer:
          - {{ include "recipe.mount" . }}
      additionalInitContainers:
        - {{ include "recipe.container" (dict "root" . "port" 8090 "apiPort" 6443) | indent 10 | trim }}
      additionalVolumes:
        # admin.conf gets its rights only after the pod is ready.
        {{- include "recipe.volumes" (dict "secret" "my-tenant-admin-kubeconfig" "key" "super-admin.conf") | nindent 8 }}
