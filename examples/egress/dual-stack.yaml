# An Egress has one address, so a dual-stack Pod needs two. These ask for theirs, and any Node may hold them.
apiVersion: crd.antrea.io/v1beta1
kind: ExternalIPPool
metadata:
  name: mail
spec:
  ipRanges:
    - {start: 198.18.0.246, end: 198.18.0.247}
    - {start: "fd5e:0:0:18::246", end: "fd5e:0:0:18::247"}
  nodeSelector: {}
---
apiVersion: crd.antrea.io/v1beta1
kind: Egress
metadata:
  name: mail-v4
spec:
  appliedTo:
    podSelector:
      matchLabels: {app: mail}
  externalIPPool: mail
  egressIP: 198.18.0.247
---
apiVersion: crd.antrea.io/v1beta1
kind: Egress
metadata:
  name: mail-v6
spec:
  appliedTo:
    podSelector:
      matchLabels: {app: mail}
  externalIPPool: mail
  egressIP: "fd5e:0:0:18::247"
