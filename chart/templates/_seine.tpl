{{- define "seine.labels" -}}
app: seine
app.kubernetes.io/name: seine
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service | quote }}
{{- end }}

{{- define "seine.agentSelector" -}}
app: seine
component: seine-agent
{{- end }}

{{/* Not empty when the agent serves Services. It must agree with the agent's reading of its config. */}}
{{- define "seine.proxyEnabled" -}}
{{- $gate := dig "AntreaProxy" true (.Values.featureGates | default dict) }}
{{- if and .Values.antreaProxy.enable $gate }}true{{ end }}
{{- end }}

{{/*
The agent's config file. Values for features that Seine lacks are passed on like the others, so that
the agent alone decides what it can serve, and refuses the rest by name.
*/}}
{{- define "seine.agentConfig" -}}
{{- $config := pick .Values
  "antreaProxy" "auditLogging" "datapath" "defaultMTU" "disableTXChecksumOffload" "dnsServerOverride"
  "ebpf" "egress" "enableBridgingMode" "featureGates" "flowExporter" "fqdnCacheMinTTL" "hostGateway"
  "hostNetworkAcceleration" "hostNetworkMode" "kubeAPIServerOverride" "multicast" "multicluster"
  "noSNAT" "nodePortLocal" "packetInRate" "podCIDRs" "secondaryNetwork" "serviceCIDR" "serviceCIDRv6"
  "snatFullyRandomPorts" "tlsCipherSuites" "tlsMinVersion" "trafficEncapMode" "trafficEncryptionMode"
  "transportInterface" "transportInterfaceCIDRs" "tunnelCsum" "tunnelPort" "tunnelType" "wireGuard" }}
{{- range $key, $value := pick .Values.agent "apiPort" "clusterPort" "enablePrometheusMetrics" "memberlist" }}
{{- $_ := set $config $key $value }}
{{- end }}
{{- with (.Values.ovs).bridgeName }}
{{- $_ := set $config "ovsBridge" . }}
{{- end }}
{{- /* The rest of ipsec is a secret key, and settings of Antrea's controller. */}}
{{- with (.Values.ipsec).authenticationMode }}
{{- $_ := set $config "ipsec" (dict "authenticationMode" .) }}
{{- end }}
{{- toYaml $config }}
{{- end }}
