# Kamaji under Cluster API, whose provider overwrites the TenantControlPlane. Name this in your Cluster's controlPlaneRef.
{{ include "recipe.howToUse" . }}
apiVersion: controlplane.cluster.x-k8s.io/v1alpha2
kind: KamajiControlPlane
metadata:
  name: my-tenant
spec:
  version: v1.34.1
  replicas: 2
  kubelet:
    preferredAddressTypes: [InternalIP, ExternalIP, Hostname]
  network:
    serviceType: LoadBalancer
  # No konnectivity.
  addons:
    coreDNS: {}
    kubeProxy: {}
  apiServer:
    extraArgs:
      - --egress-selector-config-file={{ include "recipe.selector" . }}
    extraVolumeMounts:
      - {{ include "recipe.mount" . }}
  deployment:
    podAdditionalMetadata:
      labels:
        kubeletdnat.io/run: "true"
    extraInitContainers:
      - {{ include "recipe.container" (dict "root" . "port" 8090 "apiPort" 6443) | indent 8 | trim }}
    extraVolumes:
      # admin.conf gets its rights only after the pod is ready.
      {{- include "recipe.volumes" (dict "secret" "my-tenant-admin-kubeconfig" "key" "super-admin.conf") | nindent 6 }}
