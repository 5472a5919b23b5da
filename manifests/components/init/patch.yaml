apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      initContainers:
        - name: kubeletdnat
          image: kubeletdnat
          args: [reconcile, --kubeconfig=/etc/kubeletdnat/kubeconfig]
          envFrom:
            - configMapRef:
                name: kubeletdnat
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
      volumes:
        - name: kubeletdnat-kubeconfig
          secret:
            secretName: kubeletdnat-kubeconfig
