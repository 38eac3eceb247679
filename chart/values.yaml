# The values that have an effect, at their defaults. Antrea's other values are known too:
# docs/configuration.md says how they are treated.

agentImage:
  # There is no public image. `seine-lab image` writes one for your registry.
  repository: seine
  # Empty: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
# Secrets for a private registry, as [{name: NAME}].
imagePullSecrets: []

# The API server, as host, host:port or URL. Required where there is no kube-proxy.
kubeAPIServerOverride: ""

# encap tunnels Pod traffic between Nodes. noEncap routes it as it is.
trafficEncapMode: encap
# vxlan or geneve.
tunnelType: vxlan
# 0: 4789 for VXLAN, 6081 for Geneve.
tunnelPort: 0
# Give the tunnel's UDP header a checksum over IPv4 too.
tunnelCsum: false
# Let Pods keep their own addresses outside the cluster.
noSNAT: false
# Pick masqueraded source ports at random.
snatFullyRandomPorts: false
# The link through which a Node reaches its Pods.
hostGateway: seine-gw0
# The Pods' MTU. 0: the transport interface's, less the tunnel's headers.
defaultMTU: 0
disableTXChecksumOffload: false
# The link that carries traffic between Nodes: by name, else by an address in one of the CIDRs,
# else the link that holds the Node's address.
transportInterface: ""
transportInterfaceCIDRs: []

antreaProxy:
  # Balance Pods' connections to ClusterIPs. Off leaves them to kube-proxy.
  enable: true
  # Services to leave to kube-proxy, each a ClusterIP or NAMESPACE/NAME.
  skipServices: []
  # Serve only the Services whose service.kubernetes.io/service-proxy-name label has this value.
  # Empty: only those without the label.
  serviceProxyName: ""

# Gate names and true or false, such as {PreferSameTrafficDistribution: false}.
featureGates: {}

datapath: ebpf
ebpf:
  # Table sizes, for each Node.
  maxConnections: 131072
  maxServices: 65536
  maxEndpoints: 262144
  # How long a silent connection is remembered.
  tcpIdleTimeout: 24h
  udpIdleTimeout: 2m

# 0 logs at level info, 1 to 4 at debug, more at trace.
logVerbosity: 0

cni:
  # Where the container runtime looks for CNI programs.
  hostBinPath: /opt/cni/bin

agent:
  # Serves /livez, /readyz and /metrics on each Node.
  apiPort: 10350
  enablePrometheusMetrics: true
  priorityClassName: system-node-critical
  nodeSelector:
    kubernetes.io/os: linux
  affinity: {}
  # A Node is not Ready until the agent runs there, so no taint may keep it away.
  tolerations:
    - operator: Exists
  updateStrategy:
    type: RollingUpdate
  dnsPolicy: ""
  podAnnotations: {}
  podLabels: {}
  extraVolumes: []
  antreaAgent:
    resources:
      requests:
        cpu: 200m
        memory: 128Mi
    extraArgs: []
    # Names and values.
    extraEnv: {}
    extraVolumeMounts: []
