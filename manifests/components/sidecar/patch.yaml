apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      containers:
        - name: kubeletdnat
          args: [run, --kubeconfig=/etc/kubeletdnat/kubeconfig]
          ports:
            - name: dnat-metrics
              containerPort: 8090
          volumeMounts:
            - name: kubeletdnat-kubeconfig
              mountPath: /etc/kubeletdnat
              readOnly: true
      volumes:
        - name: kubeletdnat-kubeconfig
          secret:
            secretName: kubeletdnat-kubeconfig
