apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      containers:
        - name: vpn
          image: openvpn
          command: [openvpn, --cd, /etc/vpn, --config, client.conf, --dev, tun0]
          resources:
            requests:
              cpu: 10m
              memory: 16Mi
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
          volumeMounts:
            - name: tun
              mountPath: /dev/net/tun
            - name: vpn-client
              mountPath: /etc/vpn
              readOnly: true
            - name: vpn-tmp
              mountPath: /tmp
      volumes:
        - name: tun
          hostPath:
            path: /dev/net/tun
            type: CharDevice
        - name: vpn-client
          secret:
            secretName: vpn-client
        - name: vpn-tmp
          emptyDir:
            medium: Memory
            sizeLimit: 1Mi
