{{- $env := `
# The seed's API server, whose address the kubelet fills in. Then embedded etcd's peers, and kine's
# MySQL and PostgreSQL. Edit: add vCluster Platform's ADDRESS:PORT if it runs in the seed.
- {name: KUBELETDNAT_KEEP_LOCAL, value: "$(KUBERNETES_SERVICE_HOST),:2380,:3306,:5432"}
` -}}
# Helm values for a vCluster with private nodes, and kubeletdnat in place of Konnectivity. Give them after your own.
# Follow docs/platforms.md: the Secret kubeletdnat-kubeconfig must exist first.
privateNodes:
  enabled: true
controlPlane:
  advanced:
    konnectivity:
      server: {enabled: false}
      agent: {enabled: false}
  distro:
    k8s:
      apiServer:
        extraArgs:
          # vCluster puts InternalDNS first, and the seed cannot resolve a node's name.
          - --kubelet-preferred-address-types=InternalIP,ExternalIP,Hostname
  statefulSet:
    pods:
      labels:
        kubeletdnat.io/run: "true"
    sidecarContainers:
      - {{ include "recipe.sidecar" (dict "root" . "port" 8090 "env" $env) | indent 8 | trim }}
    # Without this, the API server's first calls to a webhook would enter the seed.
    initContainers:
      - {{ include "recipe.prepare" . | indent 8 | trim }}
    persistence:
      addVolumes:
        - {{ include "kubeletdnat.volume" "kubeletdnat-kubeconfig" | indent 10 | trim }}
        - {{ include "kubeletdnat.volume" "kubeletdnat-run" | indent 10 | trim }}
experimental:
  deploy:
    host:
      manifestsTemplate: |
        apiVersion: v1
        kind: Service
        metadata:
          name: kubeletdnat-wireguard
        {{- include "recipe.serviceSpec" (list "app: vcluster" `release: "{{ .Release.Name }}"`) | nindent 8 }}
