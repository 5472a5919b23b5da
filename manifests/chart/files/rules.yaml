# Every right that the chart can grant, by the role's name and kind. A Role is in the release's namespace.

# The control plane's sidecar
kubeletdnat-control-plane:
  ClusterRole:
    - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
kubeletdnat-member:
  # It reads both boards, and writes its own. With `create` it puts back one that was deleted.
  ClusterRole:
    - apiGroups: [admissionregistration.k8s.io]
      resources: [validatingadmissionpolicies]
      resourceNames: [kubeletdnat-replicas, kubeletdnat-gateways]
      verbs: [list, watch]
    - apiGroups: [admissionregistration.k8s.io]
      resources: [validatingadmissionpolicies]
      resourceNames: [kubeletdnat-replicas]
      verbs: [create, patch]
  # It announces itself in a Lease, and deletes those of dead replicas and gateways.
  Role:
    - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch, create, update, delete]}
    # It parts gateways that share a node, and lets one tolerate taints. A policy narrows the patch to that.
    - {apiGroups: [""], resources: [pods], verbs: [list, patch]}
    - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
kubeletdnat-service-checks:
  ClusterRole:
    # What names a Service
    - apiGroups: [admissionregistration.k8s.io]
      resources: [validatingwebhookconfigurations, mutatingwebhookconfigurations]
      verbs: [list]
    - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [list]}
    - {apiGroups: [apiregistration.k8s.io], resources: [apiservices], verbs: [list]}
    # Its addresses
    - {apiGroups: [""], resources: [services], verbs: [get]}
    - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list]}
    # The value of a missing --remote-network
    - {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list]}
    # Whether a webhook's selectors pick the gateways: this and the next
    - {apiGroups: [""], resources: [namespaces], verbs: [get]}
  Role:
    - {apiGroups: [""], resources: [pods], verbs: [get]}
kubeletdnat-events:
  # A Node's Events are in the namespace `default`. A Role there would do, but kustomize would move it to ours.
  ClusterRole:
    - {apiGroups: [""], resources: [events], verbs: [get, create, patch]}

# Our pods in this cluster. Admission policies narrow what the first two may write.
kubeletdnat-wireguard-gateway:
  ClusterRole:
    - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
    - apiGroups: [admissionregistration.k8s.io]
      resources: [validatingadmissionpolicies]
      resourceNames: [kubeletdnat-replicas, kubeletdnat-gateways]
      verbs: [list, watch]
    - apiGroups: [admissionregistration.k8s.io]
      resources: [validatingadmissionpolicies]
      resourceNames: [kubeletdnat-gateways]
      verbs: [create, patch]
  Role:
    - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch, create, update, delete]}
kubeletdnat-node:
  ClusterRole:
    - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
    - apiGroups: [admissionregistration.k8s.io]
      resources: [validatingadmissionpolicies]
      resourceNames: [kubeletdnat-replicas]
      verbs: [list, watch]
  Role:
    - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch]}
kubeletdnat-gateway:
  ClusterRole:
    - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}

# Only while the mesh is being removed
kubeletdnat-cleanup:
  ClusterRole:
    - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  Role:
    - {apiGroups: [apps], resources: [daemonsets], resourceNames: [kubeletdnat-cleanup], verbs: [get]}
