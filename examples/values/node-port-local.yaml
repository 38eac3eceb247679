# Ports on each Node that lead straight to its Pods, as for examples/node-port-local.yaml.
nodePortLocal:
  enable: true
  portRange: 61000-62000
