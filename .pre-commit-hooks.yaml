- id: stratckpt-validate
  name: validate parallel strategies
  description: Check MindSpore strategy and group files, in protobuf or JSON.
  entry: stratckpt validate --pre-commit
  language: python
  files: '(?i)(strateg(y|ies)|(?<!param_)group)[^/]*(/[^/]+)?(?<!param_groups)\.(ckpt|json|pb)$'
  always_run: true  # pre-commit passes no deleted files, and would skip a commit that only deletes.
  require_serial: true  # One call checks each job once.
