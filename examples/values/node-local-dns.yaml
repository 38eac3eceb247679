# Leave the DNS Service's ClusterIP to the Node, where NodeLocal DNSCache answers for it.
antreaProxy:
  skipServices: [kube-system/kube-dns]
