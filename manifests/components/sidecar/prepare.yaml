apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
  annotations:
    # By this the other components know that there is an init container to patch.
    kubeletdnat.io/prepare: "true"
spec:
  template:
    spec:
      initContainers:
        # The API server starts beside the sidecar. Without this, its first calls to a webhook would enter the seed.
        - name: kubeletdnat-prepare
          image: kubeletdnat
          args: [prepare, --kubeconfig=/etc/kubeletdnat/kubeconfig]
          envFrom:
            - configMapRef:
                name: kubeletdnat
          env:
            - name: KUBELETDNAT_SEAL
              value: "true"
          resources:
            requests:
              cpu: 10m
              memory: 64Mi
            limits:
              memory: 128Mi
          securityContext:
            runAsUser: 0
            runAsNonRoot: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN]
            seccompProfile:
              type: RuntimeDefault
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: kubeletdnat-kubeconfig
              mountPath: /etc/kubeletdnat
              readOnly: true
            - name: kubeletdnat-run
              mountPath: /run
