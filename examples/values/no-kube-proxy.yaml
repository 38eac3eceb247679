# Seine does all that kube-proxy does. Put your own API servers here: one, or several to move between.
# Each must be in its server's certificate, and a name must resolve without the cluster's DNS.
kubeAPIServerOverride:
  - https://192.0.2.11:6443
  - https://192.0.2.12:6443
  - https://192.0.2.13:6443
antreaProxy:
  proxyAll: true
