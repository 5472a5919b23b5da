apiVersion: apps/v1
kind: Deployment
metadata:
  name: kubeletdnat-router
  namespace: {{ .Release.Namespace | quote }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  minReadySeconds: {{ .Values.balancerSeconds }}
  progressDeadlineSeconds: {{ add .Values.balancerSeconds 600 }}
  selector:
    matchLabels:
      app.kubernetes.io/name: kubeletdnat-router
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kubeletdnat-router
        kubeletdnat.io/run: "true"
    spec:
      serviceAccountName: kubeletdnat-router
      priorityClassName: {{ quote .Values.priorityClassName }}
      terminationGracePeriodSeconds: {{ add .Values.balancerSeconds 10 }}
      {{- include "kubeletdnat.placement" (dict "root" . "nodeSelector" .Values.nodeSelector "tolerations" .Values.tolerations) | nindent 6 }}
      topologySpreadConstraints:
        {{- range $key, $otherwise := dict "kubernetes.io/hostname" "DoNotSchedule" "topology.kubernetes.io/zone" "ScheduleAnyway" }}
        - topologyKey: {{ $key }}
          maxSkew: 1
          whenUnsatisfiable: {{ $otherwise }}
          nodeTaintsPolicy: Honor
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: kubeletdnat-router
          matchLabelKeys: [pod-template-hash]
        {{- end }}
      {{- if has "IPv6" .Values.service.ipFamilies }}
      # /proc/sys is read-only in any other container. The setting belongs to this pod alone.
      initContainers:
        - name: forwarding
          {{- include "kubeletdnat.image" . | nindent 10 }}
          command: [sh, -c, echo 1 > /proc/sys/net/ipv6/conf/all/forwarding]
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
      {{- end }}
      containers:
        - name: kubeletdnat
          {{- include "kubeletdnat.image" . | nindent 10 }}
          {{- include "kubeletdnat.container" . | nindent 10 }}
          args: [router]
          ports:
            - {name: wireguard, containerPort: 7838, protocol: UDP}
            - {name: dnat-metrics, containerPort: 8090}
          lifecycle:
            preStop:
              sleep: {seconds: {{ .Values.balancerSeconds }}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kubeletdnat-router
  namespace: {{ .Release.Namespace | quote }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: kubeletdnat-router
