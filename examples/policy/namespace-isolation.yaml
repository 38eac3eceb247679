# Each Namespace with a `tenant` label accepts connections from its own Pods only.
# The baseline Tier comes last, so a tenant can open more with a Kubernetes NetworkPolicy.
apiVersion: crd.antrea.io/v1beta1
kind: ClusterNetworkPolicy
metadata:
  name: namespace-isolation
spec:
  tier: baseline
  priority: 1
  appliedTo:
    - namespaceSelector:
        matchExpressions:
          - {key: tenant, operator: Exists}
  ingress:
    - name: own-namespace
      action: Allow
      from:
        - namespaces: {match: Self}
    - name: everyone-else
      action: Drop
