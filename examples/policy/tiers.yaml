# The platform team decides what crosses between tenants, and leaves the rest to each tenant.
apiVersion: crd.antrea.io/v1beta1
kind: Tier
metadata:
  name: tenancy
spec:
  # Between `networkops` (150) and `platform` (200).
  priority: 170
  description: What tenants cannot override
---
apiVersion: crd.antrea.io/v1beta1
kind: ClusterNetworkPolicy
metadata:
  name: tenant-boundaries
spec:
  tier: tenancy
  priority: 1
  appliedTo:
    - namespaceSelector:
        matchExpressions:
          - {key: tenant, operator: Exists}
  ingress:
    # Allow is final, so no tenant can hide from monitoring.
    - name: scrape-metrics
      action: Allow
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - {protocol: TCP, port: 9100}
    # Pass skips the remaining Tiers. Kubernetes policies decide, then baseline.
    - name: same-tenant
      action: Pass
      from:
        - namespaces:
            sameLabels: [tenant]
    - name: everyone-else
      action: Reject
---
# One tenant's own rule for what was passed to it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  namespace: shop
  name: postgres-only
spec:
  podSelector:
    matchLabels: {app: db}
  ingress:
    - ports:
        - {protocol: TCP, port: 5432}
