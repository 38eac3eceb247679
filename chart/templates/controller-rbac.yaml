apiVersion: v1
kind: ServiceAccount
metadata:
  name: seine-controller
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "seine.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: seine-controller
  labels:
    {{- include "seine.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [namespaces, nodes, pods, services]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch]
  {{- if dig "AntreaPolicy" true (.Values.featureGates | default dict) }}
  - apiGroups: [crd.antrea.io]
    resources: [clustergroups, clusternetworkpolicies, groups, networkpolicies, tiers]
    verbs: [list, watch]
  - apiGroups: [crd.antrea.io]
    resources: [clustergroups/status, clusternetworkpolicies/status, groups/status, networkpolicies/status]
    verbs: [patch]
  # The default Tiers.
  - apiGroups: [crd.antrea.io]
    resources: [tiers]
    verbs: [create]
  {{- end }}
  {{- if include "seine.egressEnabled" . }}
  - apiGroups: [crd.antrea.io]
    resources: [egresses, externalippools]
    verbs: [list, watch]
  # An allocated address goes in the Egress's spec.
  - apiGroups: [crd.antrea.io]
    resources: [egresses, egresses/status, externalippools/status]
    verbs: [patch]
  {{- end }}
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [crd.antrea.io]
    resources: [antreacontrollerinfos]
    verbs: [get, create, update]
  # To learn which agent is calling.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  # To keep their caBundle filled in.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [seine]
    verbs: [get, list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: seine-controller
  labels:
    {{- include "seine.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: seine-controller
subjects:
  - kind: ServiceAccount
    name: seine-controller
    namespace: {{ .Release.Namespace | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: seine-controller
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "seine.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get]
  # RBAC cannot limit create to a name.
  - apiGroups: [""]
    resources: [configmaps, secrets]
    verbs: [create]
  - apiGroups: [""]
    resources: [configmaps, secrets]
    resourceNames: [seine-ca]
    verbs: [get, list, watch, update]
  {{- if include "seine.egressEnabled" . }}
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [seine-memberlist-keys]
    verbs: [get, list, watch, update]
  {{- end }}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [seine-controller]
    verbs: [get, list, watch, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: seine-controller
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "seine.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: seine-controller
subjects:
  - kind: ServiceAccount
    name: seine-controller
    namespace: {{ .Release.Namespace | quote }}
