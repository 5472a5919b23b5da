images:
  - path: spec/template/metadata/annotations/kubeletdnat.io\/image
