apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      initContainers:
        # /proc/sys is read-only in any other container, and a kubelet refuses these in
        # securityContext.sysctls unless it was told to allow them. They belong to this pod alone.
        - name: forwarding
          image: kubeletdnat
          command:
            - sh
            - -ec
            - |
              echo 1 > /proc/sys/net/ipv4/ip_forward
              case "$KUBELETDNAT_NODE_ACCESS_NETWORK $KUBELETDNAT_ROUTE $KUBELETDNAT_REMOTE_NETWORK $KUBELETDNAT_CLUSTER_CIDR" in
                  *:*) echo 1 > /proc/sys/net/ipv6/conf/all/forwarding
              esac
          envFrom:
            - configMapRef:
                name: kubeletdnat
          resources:
            requests:
              cpu: 10m
              memory: 16Mi
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
