# Objects that are refused whatever else the cluster holds, by whom, and parts of the message.
# A policy's spec is laid over a valid priority and appliedTo, and null takes a field away.

- kinds: [ClusterNetworkPolicy, NetworkPolicy]
  by: Crd
  cases:
  - spec: {priority: null}
    says: ["spec.priority: Required value"]
  - spec: {priority: 0}
    says: [spec.priority, greater than or equal to 1]
  - spec: {ingress: [{action: allow}]}
    says: ["spec.ingress[0].action", '"Allow", "Drop", "Reject", "Pass"']
  - spec: {egress: [{action: Drop, logLabel: a b}]}
    says: ["spec.egress[0].logLabel", should match]
  - spec: {egress: [{action: Drop, to: [{ipBlock: {cidr: junk}}]}]}
    says: ["spec.egress[0].to[0].ipBlock.cidr", must be of type cidr]
  - spec: {egress: [{action: Drop, to: [{podSelector: {matchLabels: {a: b c}}}]}]}
    says: ["spec.egress[0].to[0].podSelector.matchLabels.a", should match]
  - spec: {egress: [{action: Drop, protocols: [{icmp: {icmpType: 256}}]}]}
    says: ["spec.egress[0].protocols[0].icmp.icmpType", less than or equal to 255]
  - spec: {appliedTo: null}
    says: &levels [set appliedTo either in spec or in every rule]
  - spec: {appliedTo: null, ingress: [{action: Drop}]}
    says: *levels
  - spec: {egress: [{action: Drop, appliedTo: [{group: g}]}]}
    says: *levels
  - spec: {appliedTo: null, ingress: [{action: Drop}], egress: [{action: Drop, appliedTo: [{group: g}]}]}
    says: *levels
  - spec: {tier: baseline, ingress: [{action: Pass}]}
    says: &baseline [baseline Tier, has no Pass]
  - spec: {tier: Baseline, egress: [{action: Pass}]}
    says: *baseline
  - spec: {egress: [{action: Drop, toServices: [{namespace: a, name: b}], ports: [{port: 80}]}]}
    says: &services ["spec.egress[0]", toServices cannot go with]
  - spec: {egress: [{action: Drop, toServices: [{namespace: a, name: b}], to: [{group: g}]}]}
    says: *services
  - spec: {egress: [{action: Drop, toServices: [{namespace: a, name: b}], protocols: [{icmp: {}}]}]}
    says: *services
  - spec: {egress: [{action: Drop, ports: [{endPort: 9}]}]}
    says: &range ["spec.egress[0].ports[0]", endPort needs a number in port]
  - spec: {egress: [{action: Drop, ports: [{port: 10, endPort: 9}]}]}
    says: *range
  - spec: {egress: [{action: Drop, ports: [{port: web, endPort: 9}]}]}
    says: *range
  - spec: {egress: [{action: Drop, ports: [{sourceEndPort: 9}]}]}
    says: &source ["spec.egress[0].ports[0]", sourceEndPort needs a sourcePort]
  - spec: {egress: [{action: Drop, ports: [{sourcePort: 10, sourceEndPort: 9}]}]}
    says: *source
  - spec: {appliedTo: [{group: g, podSelector: {}}]}
    says: ["spec.appliedTo[0]", group cannot go with podSelector]
  - spec: {egress: [{action: Drop, to: [{group: g, podSelector: {}}]}]}
    says: ["spec.egress[0].to[0]", group cannot go with podSelector]
  - spec: {egress: [{action: Drop, to: [{nodeSelector: {}, podSelector: {}}]}]}
    says: ["spec.egress[0].to[0]", nodeSelector cannot go with podSelector]
  - spec: {egress: [{action: Drop, to: [{ipBlock: {}}]}]}
    says: ["spec.egress[0].to[0].ipBlock", cidr is missing]
  # One mistake hides no other.
  - spec: {ingress: [{action: Drop, ports: [{port: 10, endPort: 9, sourceEndPort: 1}], from: [{group: g, ipBlock: {}}]}]}
    says: [group cannot go with, cidr is missing, endPort needs a number, sourceEndPort needs]

- kinds: [ClusterNetworkPolicy]
  by: Crd
  cases:
  - spec: {appliedTo: null, egress: [{action: Drop, appliedTo: [{group: g, namespaceSelector: {}}]}]}
    says: ["spec.egress[0].appliedTo[0]", group cannot go with, namespaceSelector]
  - spec: {egress: [{action: Drop, to: [{serviceAccount: {namespace: a, name: b}, namespaceSelector: {}}]}]}
    says: ["spec.egress[0].to[0]", serviceAccount cannot go with, namespaceSelector]
  - spec: {egress: [{action: Drop, to: [{namespaces: {match: Self}, namespaceSelector: {}}]}]}
    says: ["spec.egress[0].to[0]", namespaces cannot go with namespaceSelector]

- kinds: [ClusterNetworkPolicy, NetworkPolicy]
  by: Webhook
  cases:
  - spec: {tier: nowhere}
    says: ['spec.tier: there is no Tier "nowhere"']
  - spec: {egress: [{action: Drop, to: [{group: g, nodeSelector: {}}]}]}
    says: ["spec.egress[0].to[0]: group cannot go with nodeSelector"]
  - spec: {egress: [{action: Drop, ports: [{port: 65536}]}]}
    says: ["spec.egress[0].ports[0]: port 65536 is no port"]
  - spec: {egress: [{action: Drop, ports: [{port: ""}]}]}
    says: ["spec.egress[0].ports[0]: port is empty"]
  - spec: {egress: [{action: Drop, to: [{ipBlock: {cidr: 10.0.0.0/8, except: [11.0.0.0/16]}}]}]}
    says: ["spec.egress[0].to[0].ipBlock.except[0]: 11.0.0.0/16 is not a smaller range inside"]
  - spec: {egress: [{action: Drop, to: [{podSelector: {matchLabels: {a b: c}}}]}]}
    says: ['spec.egress[0].to[0].podSelector.matchLabels: "a b" is not a label key']
  - spec: {egress: [{action: Drop, to: [{podSelector: {matchExpressions: [{key: a, operator: In}]}}]}]}
    says: ["podSelector.matchExpressions[0]: In and NotIn need values"]
  - spec: {egress: [{action: Drop, to: [{podSelector: {matchExpressions: [{key: a, operator: Exists, values: [b]}]}}]}]}
    says: ["podSelector.matchExpressions[0]: Exists and DoesNotExist take no values"]
  - spec: {egress: [{action: Drop, to: [{podSelector: {matchExpressions: [{key: a}]}}]}]}
    says: ["podSelector.matchExpressions[0]: set operator"]
  - spec: {ingress: [{name: a, action: Drop}], egress: [{name: a, action: Drop}]}
    says: ['spec.egress[0].name: another rule is named "a"']
  - spec: {ingress: [{action: Drop}, {action: Drop}]}
    says: ['spec.ingress[1].name: another rule is named "ingress-drop-']
  - spec: {egress: [{action: Reject, to: [{ipBlock: {cidr: 224.0.0.0/4}}]}]}
    says: ["spec.egress[0].to: multicast cannot be passed or rejected"]
  - spec: {egress: [{action: Drop, to: [{ipBlock: {cidr: 224.0.0.0/4}}, {ipBlock: {cidr: 10.0.0.0/8}}]}]}
    says: ["spec.egress[0].to: a multicast ipBlock cannot go with unicast peers"]

- kinds: [ClusterNetworkPolicy]
  by: Webhook
  cases:
  - spec: {appliedTo: [{serviceAccount: {namespace: a, name: b}, podSelector: {}}]}
    says: ["spec.appliedTo[0]: serviceAccount cannot go with podSelector"]
  - spec: {egress: [{action: Drop, to: [{namespaces: {sameLabels: [a b]}}]}]}
    says: ['spec.egress[0].to[0].namespaces.sameLabels[0]: "a b" is not a label key']
  - spec: {egress: [{action: Drop, to: [{namespaces: {sameLabels: []}}]}]}
    says: ["spec.egress[0].to[0].namespaces: set either match: Self, or sameLabels"]

- kinds: [Tier]
  by: Crd
  cases:
  - spec: {priority: 256}
    says: [spec.priority, less than or equal to 255]
  - spec: {priority: 100}
    says: [this priority is reserved]
  - spec: {priority: 251}
    says: [this priority is reserved]
  - name: platform
    spec: {priority: 7}
    says: [the name of a default Tier]

- kinds: [ClusterGroup, Group]
  by: Crd
  cases:
  - spec: {podSelector: {}, childGroups: [a]}
    says: &one-way [a group selects in one way]
  - spec: {podSelector: {}, ipBlocks: []}
    says: *one-way
  - spec: {ipBlocks: [{}]}
    says: ["spec.ipBlocks[0]", cidr is missing]
  - name: loop
    spec: {childGroups: [loop]}
    says: [a group cannot be its own child]

- kinds: [ClusterGroup]
  by: Crd
  cases:
  - spec: {namespaceSelector: {}, nodeSelector: {}}
    says: *one-way

- kinds: [ClusterGroup, Group]
  by: Webhook
  cases:
  - spec: {ipBlocks: [{cidr: 10.0.0.0/8, except: [10.0.0.0/8]}]}
    says: ["spec.ipBlocks[0].except[0]: 10.0.0.0/8 is not a smaller range inside"]
  - spec: {ipBlocks: [{cidr: 10.0.0.0/8}, {cidr: 224.0.0.0/4}]}
    says: ["spec.ipBlocks: multicast ranges cannot go with unicast ones"]

- kinds: [Group]
  by: Webhook
  cases:
  - spec: {podSelector: {matchLabels: {a: 1}}}
    says: ["spec.podSelector.matchLabels: it must map keys to strings"]
  - spec: {podSelector: {matchLabels: {a: b c}}}
    says: ['spec.podSelector.matchLabels: "b c" is not a label value']
