# Helm values for a vCluster with private nodes, and kubeletdnat in place of Konnectivity. Give them after your own.
{{ include "recipe.howToUse" . }}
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
          - --egress-selector-config-file={{ include "recipe.selector" . }}
  statefulSet:
    pods:
      labels:
        kubeletdnat.io/run: "true"
    initContainers:
      - {{ include "recipe.container" (dict "root" . "port" 8090 "apiPort" 6443) | indent 8 | trim }}
    persistence:
      addVolumeMounts:
        - {{ include "recipe.mount" . }}
      addVolumes:
        {{- include "recipe.volumes" (dict "secret" "vc-my-tenant" "key" "config" "comesLate" true) | nindent 8 }}
