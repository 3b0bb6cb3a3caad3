# These walk folders rather than take the changed files: a change to a kernel can break a spec that
# did not change, and a YAML file that is named on the command line is taken for a spec.
- id: tilery-check
  name: tilery check
  description: Validates and compiles specs and .tile files. `args` may name folders and targets.
  entry: tilery check
  args: [.]
  language: python
  files: \.(tile|ya?ml|py|tuned\.json)$
  pass_filenames: false
- id: tilery-bindgen
  name: tilery bindgen --check
  description: Fails if generated bindings are stale. Needs `args`, such as [kernels, -o, ops].
  entry: tilery bindgen --check
  language: python
  files: \.(tile|ya?ml|py|tuned\.json)$
  pass_filenames: false
- id: tilery-fmt
  name: tilery fmt
  description: Formats .tile files.
  entry: tilery fmt
  language: python
  files: \.tile$
