# What Kubernetes' own roles admin, edit and view gain: the same as under Antrea.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: seine-policies-edit
  labels:
    {{- include "seine.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [crd.antrea.io]
    resources: [clustergroups, clusternetworkpolicies, networkpolicies]
    verbs: [get, list, watch, create, update, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: seine-policies-view
  labels:
    {{- include "seine.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [crd.antrea.io]
    resources: [clustergroups, clusternetworkpolicies, networkpolicies]
    verbs: [get, list, watch]
