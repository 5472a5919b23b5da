apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kubeletdnat-node
  labels:
    kubeletdnat.io/run: "true"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: kubeletdnat-node
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kubeletdnat-node
    spec:
      serviceAccountName: kubeletdnat-node
      priorityClassName: system-node-critical
      hostNetwork: true
      nodeSelector:
        kubernetes.io/os: linux
      # A tainted or unready node is the one whose logs are wanted.
      tolerations:
        - operator: Exists
      containers:
        - name: kubeletdnat
          # The node's own address, so that a public one does not serve metrics.
          args: [run, --role=node, "--metrics-address=[$(HOST_IP)]:7839"]
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: HOST_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.hostIP
          ports:
            - name: dnat-metrics
              containerPort: 7839
          volumeMounts:
            - name: key
              mountPath: /var/lib/kubeletdnat
      volumes:
        - name: key
          hostPath:
            path: /var/lib/kubeletdnat
            type: DirectoryOrCreate
