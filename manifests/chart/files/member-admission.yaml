# The control plane's sidecar may patch any pod in our namespace. This narrows that to a waiting pod's placement.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: kubeletdnat-member
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [pods]
  matchConditions:
    - name: sidecar
      expression: >-
        request.userInfo.username.matches('^(kubeletdnat$|system:serviceaccount:[^:]+:.*kubeletdnat-control-plane)')
  validations:
    - expression: >-
        !has(oldObject.spec.nodeName) && object.spec.containers == oldObject.spec.containers &&
        object.spec.?initContainers == oldObject.spec.?initContainers &&
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?annotations == oldObject.metadata.?annotations
      message: the sidecar may only add tolerations, to a pod that has no node
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: kubeletdnat-member
spec:
  policyName: kubeletdnat-member
  validationActions: [Deny]
