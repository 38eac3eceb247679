# Rights for the seine command, in two steps. docs/cli.md says which command needs which.
# The group seine-readers may run explain and query.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: seine-reader}
rules:
  - apiGroups: [""]
    resources: [namespaces, nodes, pods, services]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [seine-config]
    verbs: [get]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list]
  - apiGroups: [crd.antrea.io]
    resources: [clustergroups, clusternetworkpolicies, egresses, externalippools, groups, networkpolicies, tiers]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: seine-reader}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: seine-reader}
subjects:
  - {kind: Group, name: seine-readers}
  - {kind: Group, name: seine-operators}
---
# The group seine-operators may also run status, get, watch, log-level and version.
# Whoever can run a command in an agent's Pod is root on its Node.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: seine-operator, namespace: kube-system}
rules:
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: seine-operator, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: seine-operator}
subjects:
  - {kind: Group, name: seine-operators}
