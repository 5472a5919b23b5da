# The gateways' account may write any Lease in our namespace. This narrows that to gateways' Leases.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: kubeletdnat-wireguard-gateway
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [coordination.k8s.io]
        apiVersions: [v1]
        operations: [CREATE, UPDATE, DELETE]
        resources: [leases]
  matchConditions:
    # Loose on purpose: a namespace, prefix or suffix from kustomize must not switch the policy off.
    - name: gateway
      expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:.*kubeletdnat-wireguard-gateway')
  validations:
    # Both before and after, or a replica's Lease could be given the other label.
    - expression: >-
        [dyn(object), dyn(oldObject)].all(lease, lease == null || has(lease.metadata.labels) &&
          'kubeletdnat.io/gateway' in lease.metadata.labels && !('kubeletdnat.io/member' in lease.metadata.labels))
      message: a gateway may write only Leases with the label kubeletdnat.io/gateway and without kubeletdnat.io/member
      reason: Forbidden
    # In kube-system, it could otherwise take a leader election's Lease before its owner does.
    - expression: "(object == null ? oldObject : object).metadata.name.startsWith('kubeletdnat-')"
      message: a gateway may write only Leases whose names begin with kubeletdnat-
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: kubeletdnat-wireguard-gateway
spec:
  policyName: kubeletdnat-wireguard-gateway
  validationActions: [Deny]
