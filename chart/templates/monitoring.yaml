{{- $monitoring := .Values.monitoring | default dict }}
{{- $labels := include "seine.labels" . | fromYaml }}
{{- if ($monitoring.podMonitor).enable }}
{{- range $program := list "agent" "controller" }}
{{- if (get $.Values $program).enablePrometheusMetrics }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: seine-{{ $program }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- merge dict ($monitoring.podMonitor.labels | default dict) $labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include (printf "seine.%sSelector" $program) $ | nindent 6 }}
  # The alerts go by these jobs' names.
  jobLabel: component
  podMetricsEndpoints:
    - port: api
      {{- with $monitoring.podMonitor.interval }}
      interval: {{ quote . }}
      {{- end }}
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
      {{- if eq $program "controller" }}
      scheme: https
      tlsConfig:
        serverName: seine.{{ $.Release.Namespace }}.svc
        ca:
          configMap: {name: seine-ca, key: ca.crt}
      {{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- if ($monitoring.alerts).enable }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: seine
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge dict ($monitoring.alerts.labels | default dict) $labels | toYaml | nindent 4 }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if ($monitoring.dashboard).enable }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: seine-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge dict ($monitoring.dashboard.labels | default dict) $labels | toYaml | nindent 4 }}
data:
  seine.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
