# A ClusterGroup names a set of Pods or addresses once, for any number of policies.
apiVersion: crd.antrea.io/v1beta1
kind: ClusterGroup
metadata:
  name: databases
spec:
  # The Pods that this Service selects.
  serviceReference: {namespace: shop, name: db}
---
apiVersion: crd.antrea.io/v1beta1
kind: ClusterGroup
metadata:
  name: tenant-apis
spec:
  namespaceSelector:
    matchExpressions:
      - {key: tenant, operator: Exists}
  podSelector:
    matchLabels: {app: api}
---
apiVersion: crd.antrea.io/v1beta1
kind: ClusterGroup
metadata:
  name: backup-hosts
spec:
  ipBlocks:
    - cidr: 192.0.2.0/28
---
# A child cannot have children of its own.
apiVersion: crd.antrea.io/v1beta1
kind: ClusterGroup
metadata:
  name: database-clients
spec:
  childGroups: [tenant-apis, backup-hosts]
---
apiVersion: crd.antrea.io/v1beta1
kind: ClusterNetworkPolicy
metadata:
  name: database-access
spec:
  tier: securityops
  priority: 10
  appliedTo:
    - group: databases
  ingress:
    - name: clients
      action: Allow
      from:
        - group: database-clients
      ports:
        - {protocol: TCP, port: 5432}
    - name: everyone-else
      action: Drop
