{{- /*
A member whose Lease is refused or delayed announces itself in an annotation of its board. No webhook is ever asked
about this kind of object, and a policy without a binding does nothing. Never bind these: members may change them.
The defaults are spelt out, or a server-side apply would conflict with a member that has put its board back.
*/}}
{{- if or .Values.gateways.enabled .Values.mesh.enabled }}
{{- range list "replicas" "gateways" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: kubeletdnat-{{ . }}
spec:
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - apiGroups: [kubeletdnat.io]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [nothing]
        scope: "*"
  validations:
    - expression: "true"
{{- end }}
{{- end }}
