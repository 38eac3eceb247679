# Larger tables, for Nodes with many connections in a cluster with many endpoints.
ebpf:
  maxConnections: 1048576
  maxEndpoints: 1048576
agent:
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  antreaAgent:
    resources:
      requests:
        memory: 512Mi
