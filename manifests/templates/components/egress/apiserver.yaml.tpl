- op: add
  path: /spec/template/spec/containers/0/command/-
  value: --egress-selector-config-file={{ include "recipe.selector" . }}
- op: add
  path: /spec/template/spec/containers/0/volumeMounts/-
  value: {{ include "recipe.mount" . }}
