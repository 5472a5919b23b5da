# A k0smotron control plane with kubeletdnat in place of Konnectivity. Follow docs/platforms.md: the Secret
# kubeletdnat-kubeconfig must exist first.
apiVersion: v1
kind: Service
metadata:
  name: kubeletdnat-wireguard
  labels:
    app.kubernetes.io/name: kubeletdnat
spec:
  type: LoadBalancer
  # So a replica is found before it is ready.
  publishNotReadyAddresses: true
  # Affinity would send all of a gateway's flows to one replica.
  sessionAffinity: None
  selector:
    app: k0smotron
    cluster: hosted # Edit: the Cluster's name
    kubeletdnat.io/run: "true"
  ports:
    - {name: wireguard, protocol: UDP, port: 7838}
---
apiVersion: k0smotron.io/v1beta2
kind: Cluster
metadata:
  name: hosted
  annotations:
    # Raise this with each change of the flags or the patch. Neither replaces the pods by itself.
    revision: "1"
spec:
  version: v1.34.3-k0s.0
  replicas: 3
  service:
    type: LoadBalancer
    # The API server has this port inside the pod too.
    apiPort: 30443
  controlPlaneFlags:
    - --disable-components=konnectivity-server
  patches:
    - target: {kind: StatefulSet, component: control-plane}
      patch:
        # A strategic patch would put the sidecar first, where k0smotron looks for k0s.
        type: json
        content: |
          - op: add
            path: /spec/template/metadata/labels/kubeletdnat.io~1run
            value: "true"
          - op: add
            path: /spec/template/spec/containers/-
            value:
              name: kubeletdnat
              image: &image registry.example/kubeletdnat:0.2.0 # Edit
              args: [run, --kubeconfig=/etc/kubeletdnat/kubeconfig]
              env: &env
                # Edit: the address or name of the Service kubeletdnat-wireguard, as the hosted cluster reaches it.
                - {name: KUBELETDNAT_ENDPOINT, value: "192.0.2.2:7838"}
                # Edit: the hosted cluster's pods, Services and nodes, as the gateways have them.
                - {name: KUBELETDNAT_REMOTE_NETWORK, value: "10.244.0.0/16,10.96.0.0/12,10.1.0.0/16"}
                # Edit: apiPort, which k0s dials at the pod's own address. Then kine's MySQL, PostgreSQL and NATS.
                - {name: KUBELETDNAT_KEEP_LOCAL, value: ":30443,:3306,:5432,:4222,:6222"}
                # Edit: apiPort.
                - {name: KUBELETDNAT_MASTER, value: "https://127.0.0.1:30443"}
                # k0smotron's spec.monitoring takes 8090.
                - {name: KUBELETDNAT_METRICS_ADDRESS, value: ":8091"}
                - {name: KUBELETDNAT_NODE_ACCESS_NETWORK, value: 10.254.0.0/16}
                - {name: KUBELETDNAT_WIREGUARD, value: "true"}
                - {name: KUBELETDNAT_MEMBER_NAMESPACE, value: kubeletdnat}
                - {name: KUBELETDNAT_READY_TIMEOUT, value: 1m}
                - {name: KUBELETDNAT_PROBE_PERIOD, value: 5m}
              ports:
                - {name: dnat-metrics, containerPort: 8091}
              resources:
                requests: {cpu: 10m, memory: 64Mi}
                limits: {memory: 256Mi}
              securityContext: &securityContext
                runAsUser: 0
                runAsNonRoot: false
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL], add: [NET_ADMIN]}
                seccompProfile: {type: RuntimeDefault}
              startupProbe:
                httpGet: {path: /healthz, port: dnat-metrics}
                periodSeconds: 1
                timeoutSeconds: 5
                failureThreshold: 120
              readinessProbe:
                httpGet: {path: /readyz, port: dnat-metrics}
                periodSeconds: 2
                timeoutSeconds: 5
                failureThreshold: 30
              livenessProbe:
                httpGet: {path: /healthz, port: dnat-metrics}
                periodSeconds: 20
                timeoutSeconds: 5
              lifecycle:
                preStop:
                  sleep: {seconds: 10}
              volumeMounts: &volumeMounts
                - {name: kubeletdnat-kubeconfig, mountPath: /etc/kubeletdnat, readOnly: true}
                - {name: kubeletdnat-run, mountPath: /run}
          # Without this, the API server's first calls to a webhook would enter the seed.
          - op: add
            path: /spec/template/spec/initContainers/-
            value:
              name: kubeletdnat-prepare
              image: *image
              args: [prepare, --kubeconfig=/etc/kubeletdnat/kubeconfig]
              env: *env
              resources:
                requests: {cpu: 10m, memory: 64Mi}
                limits: {memory: 128Mi}
              securityContext: *securityContext
              terminationMessagePolicy: FallbackToLogsOnError
              volumeMounts: *volumeMounts
          - op: add
            path: /spec/template/spec/volumes/-
            value:
              name: kubeletdnat-kubeconfig
              secret: {secretName: kubeletdnat-kubeconfig}
          - op: add
            path: /spec/template/spec/volumes/-
            value:
              name: kubeletdnat-run
              emptyDir: {medium: Memory, sizeLimit: 1Mi}
