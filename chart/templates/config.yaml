apiVersion: v1
kind: ConfigMap
metadata:
  name: seine-config
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "seine.labels" . | nindent 4 }}
data:
  antrea-agent.conf: |
    {{- include "seine.agentConfig" . | nindent 4 }}
  antrea-controller.conf: |
    {{- include "seine.controllerConfig" . | nindent 4 }}
