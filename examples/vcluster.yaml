# Helm values for a vCluster with private nodes, and kubeletdnat in place of Konnectivity. Give them after your own.
# Follow docs/platforms.md: the Secret kubeletdnat-kubeconfig must exist first.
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
          # vCluster puts InternalDNS first, and the seed cannot resolve a node's name.
          - --kubelet-preferred-address-types=InternalIP,ExternalIP,Hostname
  statefulSet:
    pods:
      labels:
        kubeletdnat.io/run: "true"
    sidecarContainers:
      - name: kubeletdnat
        image: &image registry.example/kubeletdnat:0.2.0 # Edit
        args: [run, --kubeconfig=/etc/kubeletdnat/kubeconfig]
        env: &env
          # Edit: the address or name of the Service kubeletdnat-wireguard, as the hosted cluster reaches it.
          - {name: KUBELETDNAT_ENDPOINT, value: "192.0.2.2:7838"}
          # Edit: the hosted cluster's pods, Services and nodes, as the gateways have them.
          - {name: KUBELETDNAT_REMOTE_NETWORK, value: "10.244.0.0/16,10.96.0.0/12,10.1.0.0/16"}
          # The seed's API server, whose address the kubelet fills in. Then embedded etcd's peers, and kine's
          # MySQL and PostgreSQL. Edit: add vCluster Platform's ADDRESS:PORT if it runs in the seed.
          - {name: KUBELETDNAT_KEEP_LOCAL, value: "$(KUBERNETES_SERVICE_HOST),:2380,:3306,:5432"}
          - {name: KUBELETDNAT_NODE_ACCESS_NETWORK, value: 10.254.0.0/16}
          - {name: KUBELETDNAT_WIREGUARD, value: "true"}
          - {name: KUBELETDNAT_MEMBER_NAMESPACE, value: kubeletdnat}
          - {name: KUBELETDNAT_READY_TIMEOUT, value: 1m}
          - {name: KUBELETDNAT_PROBE_PERIOD, value: 5m}
        ports:
          - {name: dnat-metrics, containerPort: 8090}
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
    initContainers:
      - name: kubeletdnat-prepare
        image: *image
        args: [prepare, --kubeconfig=/etc/kubeletdnat/kubeconfig]
        env: *env
        resources:
          requests: {cpu: 10m, memory: 64Mi}
          limits: {memory: 128Mi}
        securityContext: *securityContext
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts: *volumeMounts
    persistence:
      addVolumes:
        - name: kubeletdnat-kubeconfig
          secret: {secretName: kubeletdnat-kubeconfig}
        - name: kubeletdnat-run
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
experimental:
  deploy:
    host:
      manifestsTemplate: |
        apiVersion: v1
        kind: Service
        metadata:
          name: kubeletdnat-wireguard
        spec:
          type: LoadBalancer
          # So a replica is found before it is ready.
          publishNotReadyAddresses: true
          # Affinity would send all of a gateway's flows to one replica.
          sessionAffinity: None
          selector:
            app: vcluster
            release: "{{ .Release.Name }}"
            kubeletdnat.io/run: "true"
          ports:
            - {name: wireguard, protocol: UDP, port: 7838}
