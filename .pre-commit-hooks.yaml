- id: stratckpt-validate
  name: validate parallel strategies
  description: Check MindSpore strategy and group files, in protobuf or JSON.
  entry: stratckpt validate
  language: python
  files: '(?i)(strategy|group)[^/]*(/[^/]+)?\.(ckpt|json|pb)$'
  require_serial: true  # One call sees all the files, and so the conflicts between them.
