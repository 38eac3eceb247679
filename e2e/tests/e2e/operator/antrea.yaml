# A cluster's worth of what users of Antrea have. Only the first object is beyond Seine.
apiVersion: crd.antrea.io/v1beta1
kind: NetworkPolicy
metadata: {name: by-name, namespace: default}
spec:
  priority: 2
  appliedTo: [{podSelector: {matchLabels: {app: reports}}}]
  egress: [{name: partner, action: Allow, to: [{fqdn: partner.example}], enableLogging: false}]
---
apiVersion: crd.antrea.io/v1beta1
kind: Tier
metadata: {name: audit}
spec: {priority: 10, description: Before all others}
---
apiVersion: crd.antrea.io/v1beta1
kind: Tier
metadata: {name: application}
spec: {priority: 250, description: Made by the controller}
---
apiVersion: crd.antrea.io/v1beta1
kind: ClusterGroup
metadata: {name: servers}
spec: {podSelector: {matchLabels: {app: moved}}}
---
apiVersion: crd.antrea.io/v1beta1
kind: Group
metadata: {name: offices, namespace: default}
spec: {ipBlocks: [{cidr: 192.0.2.0/24}]}
---
apiVersion: crd.antrea.io/v1beta1
kind: ClusterNetworkPolicy
metadata: {name: no-admin, labels: {team: security}, annotations: {ticket: "17"}}
spec:
  tier: audit
  priority: 1.5
  appliedTo: [{group: servers}]
  ingress: [{name: admin, action: Reject, ports: [{protocol: TCP, port: 9090}], enableLogging: true}]
---
apiVersion: crd.antrea.io/v1beta1
kind: ExternalIPPool
metadata: {name: partners}
spec: {ipRanges: [{start: 198.18.0.240, end: 198.18.0.243}], nodeSelector: {}}
---
apiVersion: crd.antrea.io/v1beta1
kind: Egress
metadata: {name: partners}
spec:
  appliedTo: {podSelector: {matchLabels: {app: moved}}}
  externalIPPool: partners
  egressIP: 198.18.0.242
---
apiVersion: crd.antrea.io/v1beta1
kind: Traceflow
metadata: {name: yesterday}
spec: {source: {namespace: default, pod: a}, destination: {ip: 192.0.2.1}}
