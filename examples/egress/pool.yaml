# The payments Pods of the Namespace `shop` leave from one address, which moves between the Nodes
# labelled network-role=egress-gateway.
apiVersion: crd.antrea.io/v1beta1
kind: ExternalIPPool
metadata:
  name: partners
spec:
  # Free addresses on the Nodes' link. These are the lab's.
  ipRanges:
    - {start: 198.18.0.248, end: 198.18.0.250}
  nodeSelector:
    matchLabels: {network-role: egress-gateway}
---
apiVersion: crd.antrea.io/v1beta1
kind: Egress
metadata:
  name: payments
spec:
  appliedTo:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: shop}
    podSelector:
      matchLabels: {app: payments}
  # With no egressIP the controller picks one, and writes it here.
  externalIPPool: partners
