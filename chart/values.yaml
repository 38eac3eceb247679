# The values that have an effect, at their defaults. Antrea's other values are known too:
# docs/configuration.md says how they are treated.

agentImage:
  # There is no public image. `seine-lab image` writes one for your registry.
  repository: seine
  # Empty: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
# The image has both programs. What is empty here is taken from agentImage.
controllerImage:
  repository: ""
  tag: ""
  pullPolicy: ""
# With datapath ovs, the image that takes agentImage's place. What is empty here is taken from
# agentImage, with -ovs after its tag. `seine-lab image --datapath ovs` writes one.
ovsImage:
  repository: ""
  tag: ""
  pullPolicy: ""
# Secrets for a private registry, as [{name: NAME}].
imagePullSecrets: []

# The API server, as host, host:port or URL. Required where there is no kube-proxy.
# Several are a list, or text with commas. Seine moves to another when the one in use fails.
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
  # Do all that kube-proxy does: serve Nodes and outside clients too. Set kubeAPIServerOverride with it.
  proxyAll: false
  # The rest is for proxyAll. NodePorts are served at a Node's addresses in these CIDRs. Empty: at all.
  nodePortAddresses: []
  # Off sends traffic for a LoadBalancer's address to the load balancer, from inside the cluster too.
  proxyLoadBalancerIPs: true
  # Leave /healthz and each healthCheckNodePort to a kube-proxy that is still running.
  disableServiceHealthCheckServer: false
  # Where /healthz is served. Empty: 0.0.0.0:10256.
  serviceHealthCheckServerBindAddress: ""

nodePortLocal:
  # Give a port on its Node to each Pod of a Service with nodeportlocal.antrea.io/enabled: "true".
  enable: false
  portRange: 61000-62000

# The ranges of ClusterIPs, as the API server has them. Needed with antreaProxy.enable off.
serviceCIDR: 10.96.0.0/12
serviceCIDRv6: ""

networkPolicy:
  # Start new Pods without their policies while no controller can be reached.
  failOpen: false
# The most packets that a Node logs in a second, for rules with enableLogging.
packetInRate: 5000
# Rotation of /var/log/antrea/networkpolicy/np.log on each Node.
auditLogging:
  # MiB.
  maxSize: 500
  # Rotated files to keep, and for how many days. 0: no limit.
  maxBackups: 3
  maxAge: 28
  compress: true

# Egress needs trafficEncapMode encap.
egress:
  # Destinations that no Egress captures.
  exceptCIDRs: []
  # 1 to 255. The Node annotation node.antrea.io/max-egress-ips overrides it.
  maxEgressIPsPerNode: 255
  # Pick translated source ports at random. Empty: as the snatFullyRandomPorts above.
  snatFullyRandomPorts:
  # While no Node holds a Pod's Egress IP, let the Pod leave as others do. Off drops that traffic.
  fallbackToNodeIP: false

# Gate names and true or false, such as {PreferSameTrafficDistribution: false}.
featureGates: {}

# ebpf, or ovs for Open vSwitch.
datapath: ebpf
ebpf:
  # Table sizes, for each Node.
  maxConnections: 131072
  maxServices: 65536
  maxEndpoints: 262144
  maxPolicyEntries: 524288
  # Write and strip the tunnel's headers in eBPF. Those packets bypass the Node's firewall and IPsec.
  tunnelFastPath: true
  # How long a silent connection is remembered.
  tcpIdleTimeout: 24h
  udpIdleTimeout: 2m

# system forwards in the kernel, and needs its openvswitch module. netdev forwards in userspace, slowly.
ovsDatapathType: system
# Another name for ovs.bridgeName, which it overrides.
ovsBridge: ""
ovs:
  bridgeName: br-int
  # Limits, for each Node.
  maxConnections: 131072
  maxPolicyFlows: 250000
  # How long a silent connection is remembered.
  tcpIdleTimeout: 24h
  udpIdleTimeout: 2m
  # Of the DaemonSet seine-ovs. A Node's Pods have no network while its switch is replaced, and
  # OnDelete lets you choose when.
  updateStrategy:
    type: RollingUpdate

# 0 logs at level info, 1 to 4 at debug, more at trace.
logVerbosity: 0
# text, or json for an object a line.
logFormat: text

# The first two need the Prometheus Operator's CRDs. Labels are those that your Prometheus or Grafana selects by.
monitoring:
  podMonitor:
    enable: false
    labels: {}
    # Empty: Prometheus' own.
    interval: ""
  # A PrometheusRule with monitoring/alerts.yaml.
  alerts:
    enable: false
    labels: {}
  # A ConfigMap with monitoring/dashboard.json.
  dashboard:
    enable: false
    labels:
      grafana_dashboard: "1"

cni:
  # Where the container runtime looks for CNI programs.
  hostBinPath: /opt/cni/bin
  plugins:
    # Serve Pods' hostPorts. Seine does that itself, and chains no plugin.
    portmap: true

agent:
  # Serves /livez, /readyz and /metrics on each Node.
  apiPort: 10350
  # The UDP port on which agents agree on who holds each Egress IP.
  clusterPort: 10351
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
  # The container of the DaemonSet seine-ovs, which is placed as the agent is.
  antreaOVS:
    resources:
      requests:
        cpu: 200m
        memory: 128Mi
    extraArgs: []
    extraEnv: {}

controller:
  # One leads, and the others stand by. Each needs a Node of its own: on one Node, set 1.
  replicas: 2
  # Serves agents, admission, /livez, /readyz and /metrics over TLS, on its Node's addresses.
  apiPort: 10349
  enablePrometheusMetrics: true
  # Of the controller's certificates, which it renews by itself.
  certificateLifetime: 8760h
  priorityClassName: system-cluster-critical
  nodeSelector:
    kubernetes.io/os: linux
  affinity: {}
  # Besides these, a controller may always be scheduled on a Node that has no Pod network yet.
  tolerations:
    - {key: CriticalAddonsOnly, operator: Exists}
    - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
    # Only for a time, so that a controller on a dead Node is replaced.
    - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 300}
    - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 10}
  podAnnotations: {}
  podLabels: {}
  antreaController:
    resources:
      requests:
        cpu: 200m
        memory: 100Mi
    extraArgs: []
    # Names and values.
    extraEnv: {}
