apiVersion: v1
kind: ServiceAccount
metadata:
  name: seine-agent
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "seine.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: seine-agent
  labels:
    {{- include "seine.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [crd.antrea.io]
    resources: [antreaagentinfos]
    verbs: [get, create, update]
  {{- if or .Values.transportInterface .Values.transportInterfaceCIDRs }}
  # To publish the Node's transport addresses in an annotation.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  {{- end }}
  {{- if or (include "seine.proxyEnabled" .) (include "seine.nodePortLocalEnabled" .) }}
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch]
  {{- end }}
  {{- if include "seine.proxyEnabled" . }}
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  {{- end }}
  {{- if include "seine.nodePortLocalEnabled" . }}
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # To publish a Pod's ports in an annotation.
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  {{- end }}
  {{- if include "seine.egressEnabled" . }}
  - apiGroups: [crd.antrea.io]
    resources: [egresses, externalippools]
    verbs: [list, watch]
  - apiGroups: [crd.antrea.io]
    resources: [egresses/status]
    verbs: [patch]
  # No Egress captures a connection to a ClusterIP.
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: seine-agent
  labels:
    {{- include "seine.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: seine-agent
subjects:
  - kind: ServiceAccount
    name: seine-agent
    namespace: {{ .Release.Namespace | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: seine-agent
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "seine.labels" . | nindent 4 }}
rules:
  # To find the controller, and to check its certificate.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [seine-ca]
    verbs: [list, watch]
  {{- if include "seine.egressEnabled" . }}
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [seine-memberlist-keys]
    verbs: [list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: seine-agent
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "seine.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: seine-agent
subjects:
  - kind: ServiceAccount
    name: seine-agent
    namespace: {{ .Release.Namespace | quote }}
