apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      containers:
        - name: kubeletdnat
          env:
            - name: KUBELETDNAT_WIREGUARD
              value: "true"
            # Not kube-system, where the right to write Leases would reach every leader election.
            - name: KUBELETDNAT_MEMBER_NAMESPACE
              value: kubeletdnat
          volumeMounts:
            - name: tun
              mountPath: /dev/net/tun
      volumes:
        # For wireguard-go, where the kernel has no WireGuard.
        - name: tun
          hostPath:
            path: /dev/net/tun
            type: CharDevice
