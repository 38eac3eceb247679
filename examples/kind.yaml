# A kind cluster with no network plugin of its own: kind create cluster --config examples/kind.yaml
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
networking:
  disableDefaultCNI: true
  podSubnet: 10.244.0.0/16
  # "none" leaves kube-proxy out. Seine then needs antreaProxy.proxyAll and kubeAPIServerOverride.
  kubeProxyMode: iptables
# Lets the API server reach Seine's webhooks without kube-proxy.
kubeadmConfigPatches:
  - |
    kind: ClusterConfiguration
    apiServer:
      extraArgs:
        enable-aggregator-routing: "true"
nodes:
  - role: control-plane
  - role: worker
  - role: worker
