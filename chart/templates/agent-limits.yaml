{{- /* RBAC cannot limit a right to one Node's objects, or to one annotation. */ -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: seine-agent
  labels:
    {{- include "seine.labels" . | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/status, nodes/status], operations: [UPDATE]}
      - {apiGroups: [crd.antrea.io], apiVersions: ["*"], resources: [antreaagentinfos], operations: [CREATE, UPDATE]}
  matchConditions:
    - name: agent
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:seine-agent"
  variables:
    - name: node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([""])[0]
    - name: isPod
      expression: request.resource.resource == "pods"
    - name: key
      expression: 'variables.isPod ? "nodeportlocal.antrea.io" : "node.antrea.io/transport-addresses"'
    - name: before
      expression: oldObject.metadata.?annotations.orValue({})
    - name: after
      expression: object.metadata.?annotations.orValue({})
  validations:
    - message: an agent may write only to its own Node's objects
      reason: Forbidden
      # A token names no Node if it is bound to no Pod, or if ServiceAccountTokenPodNodeInfo is off.
      expression: 'variables.node == "" || (variables.isPod ? object.spec.?nodeName.orValue("?") : object.metadata.name) == variables.node'
    - message: an agent may change nothing but its own annotation
      reason: Forbidden
      expression: >-
        request.resource.resource == "antreaagentinfos" ||
        object.?status == oldObject.?status &&
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        variables.before.all(it, it == variables.key || it in variables.after) &&
        variables.after.all(it, it == variables.key || variables.before[?it] == optional.of(variables.after[it]))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: seine-agent
  labels:
    {{- include "seine.labels" . | nindent 4 }}
spec:
  policyName: seine-agent
  validationActions: [Deny]
