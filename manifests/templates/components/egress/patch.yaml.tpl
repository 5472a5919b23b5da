{{- $env := `
- name: KUBELETDNAT_INSTALL_GATEWAYS
  valueFrom:
    fieldRef:
      fieldPath: metadata.annotations['kubeletdnat.io/image']
` -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    metadata:
      labels:
        kubeletdnat.io/run: "true"
      annotations:
        # The gateways' image. `images` changes it too.
        kubeletdnat.io/image: kubeletdnat
    spec:
      initContainers:
        - {{ include "recipe.sidecar" (dict "root" . "image" "kubeletdnat" "env" $env "port" 8090 "apiPort" 6443) | indent 10 | trim }}
          envFrom:
            - configMapRef:
                name: kubeletdnat
      volumes:
        {{- include "recipe.volumes" (dict "secret" "admin-kubeconfig" "key" "kubeconfig") | nindent 8 }}
