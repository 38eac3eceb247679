# The controller fills in each caBundle. The field must stay out of here, even empty: Helm leaves
# alone only what the chart never names.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: seine
  labels:
    {{- include "seine.labels" . | nindent 4 }}
webhooks:
  - name: mutate.policy.seine.internal
    clientConfig:
      service:
        name: seine
        namespace: {{ .Release.Namespace | quote }}
        path: /mutate
    admissionReviewVersions: [v1]
    failurePolicy: Fail
    sideEffects: None
    timeoutSeconds: 10
    rules:
      - apiGroups: [crd.antrea.io]
        apiVersions: [v1beta1]
        resources: [clusternetworkpolicies, networkpolicies]
        operations: [CREATE, UPDATE]
  {{- if include "seine.egressEnabled" . }}
  # It keeps an allocated address when a manifest without one replaces the Egress.
  - name: mutate.egress.seine.internal
    clientConfig:
      service:
        name: seine
        namespace: {{ .Release.Namespace | quote }}
        path: /mutate
    admissionReviewVersions: [v1]
    failurePolicy: Fail
    sideEffects: None
    timeoutSeconds: 10
    rules:
      - apiGroups: [crd.antrea.io]
        apiVersions: [v1beta1]
        resources: [egresses]
        operations: [UPDATE]
  {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: seine
  labels:
    {{- include "seine.labels" . | nindent 4 }}
webhooks:
  - name: validate.policy.seine.internal
    clientConfig:
      service:
        name: seine
        namespace: {{ .Release.Namespace | quote }}
        path: /validate
    admissionReviewVersions: [v1]
    failurePolicy: Fail
    sideEffects: None
    timeoutSeconds: 10
    rules:
      - apiGroups: [crd.antrea.io]
        apiVersions: [v1beta1]
        resources: [clustergroups, clusternetworkpolicies, groups, networkpolicies, tiers]
        operations: [CREATE, UPDATE]
      # Nothing else waits for a controller to be deleted, so neither does a Namespace.
      - apiGroups: [crd.antrea.io]
        apiVersions: [v1beta1]
        resources: [tiers]
        operations: [DELETE]
  # Whatever the gates: with Egress off, the controller refuses what nothing would serve. No
  # subresource is named, so agents write status while no controller runs.
  - name: validate.egress.seine.internal
    clientConfig:
      service:
        name: seine
        namespace: {{ .Release.Namespace | quote }}
        path: /validate
    admissionReviewVersions: [v1]
    failurePolicy: Fail
    sideEffects: None
    timeoutSeconds: 10
    rules:
      - apiGroups: [crd.antrea.io]
        apiVersions: [v1beta1]
        resources: [egresses, externalippools]
        operations: [CREATE, UPDATE]
