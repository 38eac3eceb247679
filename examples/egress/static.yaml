# The reports Pods of every Namespace leave from an address that a Node already has: here that of the
# lab's node2. Seine never adds, moves or removes it, so there is no failover.
apiVersion: crd.antrea.io/v1beta1
kind: Egress
metadata:
  name: reports
spec:
  appliedTo:
    podSelector:
      matchLabels: {app: reports}
  egressIP: 198.18.0.12
