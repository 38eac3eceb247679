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

{{- define "seine.controllerSelector" -}}
app: seine
component: seine-controller
{{- end }}

{{- define "seine.ovsSelector" -}}
app: seine
component: seine-ovs
{{- end }}

{{/*
Of a container, from its image values. What they leave empty is the agent's, which with Open vSwitch
is the variant that has it.
*/}}
{{- define "seine.image" -}}
{{- $own := .image | default dict }}
{{- $agent := .root.Values.agentImage }}
{{- $tag := $agent.tag | default .root.Chart.AppVersion }}
{{- if eq .root.Values.datapath "ovs" }}
{{- if not (or (hasSuffix "-ovs" $tag) (contains "@" $tag)) }}
{{- $tag = printf "%s-ovs" $tag }}
{{- end }}
{{- $variant := .root.Values.ovsImage | default dict }}
{{- $tag = $variant.tag | default $tag }}
{{- $agent = merge dict (pick $variant "repository" "pullPolicy") $agent }}
{{- end }}
{{- $tag = $own.tag | default $tag -}}
image: {{ printf "%s:%s" ($own.repository | default $agent.repository) $tag | quote }}
imagePullPolicy: {{ $own.pullPolicy | default $agent.pullPolicy | quote }}
{{- end }}

{{- define "seine.logLevel" -}}
--log-level={{ ternary "debug" "trace" (le (int .Values.logVerbosity) 4) }}
{{- end }}

{{/* A container's variables: Seine's Namespace, then those of an extraEnv value. */}}
{{- define "seine.env" -}}
- name: POD_NAMESPACE
  valueFrom:
    fieldRef:
      fieldPath: metadata.namespace
{{- range $name, $value := . }}
- name: {{ toJson $name }}
  value: {{ kindIs "string" $value | ternary $value (toJson $value) | toJson }}
{{- end }}
{{- end }}

{{/* Not empty when the agent serves Services. It must agree with the agent's reading of its config. */}}
{{- define "seine.proxyEnabled" -}}
{{- $gate := dig "AntreaProxy" true (.Values.featureGates | default dict) }}
{{- if and .Values.antreaProxy.enable $gate }}true{{ end }}
{{- end }}

{{/* Not empty when there is NodePortLocal. It must agree with the agent's reading of its config. */}}
{{- define "seine.nodePortLocalEnabled" -}}
{{- $gate := dig "NodePortLocal" true (.Values.featureGates | default dict) }}
{{- if and (.Values.nodePortLocal).enable $gate }}true{{ end }}
{{- end }}

{{/* Not empty when there is Egress. It must agree with the agent's reading of its config. */}}
{{- define "seine.egressEnabled" -}}
{{- $gate := dig "Egress" true (.Values.featureGates | default dict) }}
{{- if and $gate (ne (lower (.Values.trafficEncapMode | default "")) "noencap") }}true{{ end }}
{{- end }}

{{/*
The gates that only the controller acts on. A gate goes only in the file of a program that it
concerns, so that a change rolls no other.
*/}}
{{- define "seine.controllerGates" -}}
{{- $gates := .Values.featureGates | default dict }}
{{- pick $gates "AdminNetworkPolicy" "AntreaPolicy" "ClusterNetworkPolicy" "NodeIPAM" | toYaml }}
{{- end }}

{{- define "seine.controllerConfig" -}}
{{- $config := pick .Values "kubeAPIServerOverride" "tlsMinVersion" }}
{{- range $key, $value := pick .Values.controller "apiPort" "certificateLifetime" "enablePrometheusMetrics" }}
{{- $_ := set $config $key $value }}
{{- end }}
{{- $gates := include "seine.controllerGates" . | fromYaml }}
{{- /* With noEncap too, so that an Egress which no agent would serve is refused. */}}
{{- if not (include "seine.egressEnabled" .) }}
{{- $_ := set $gates "Egress" false }}
{{- end }}
{{- $_ := set $config "featureGates" $gates }}
{{- toYaml $config }}
{{- end }}

{{/*
The agent's config file. Values for features that Seine lacks are passed on like the others, so that
the agent alone decides what it can serve, and refuses the rest by name.
*/}}
{{- define "seine.agentConfig" -}}
{{- $config := pick .Values
  "antreaProxy" "auditLogging" "datapath" "defaultMTU" "disableTXChecksumOffload" "dnsServerOverride"
  "ebpf" "egress" "enableBridgingMode" "flowExporter" "fqdnCacheMinTTL" "hostGateway"
  "hostNetworkAcceleration" "hostNetworkMode" "kubeAPIServerOverride" "multicast" "multicluster"
  "networkPolicy" "noSNAT" "nodePortLocal" "packetInRate" "podCIDRs" "secondaryNetwork" "serviceCIDR"
  "serviceCIDRv6" "snatFullyRandomPorts" "trafficEncapMode" "trafficEncryptionMode"
  "transportInterface" "transportInterfaceCIDRs" "tunnelCsum" "tunnelPort" "tunnelType" "wireGuard" }}
{{- range $key, $value := pick .Values.agent "apiPort" "clusterPort" "enablePrometheusMetrics" "memberlist" }}
{{- $_ := set $config $key $value }}
{{- end }}
{{- $gates := deepCopy (.Values.featureGates | default dict) }}
{{- range include "seine.controllerGates" . | fromYaml | keys }}
{{- $_ := unset $gates . }}
{{- end }}
{{- $_ := set $config "featureGates" $gates }}
{{- $_ := set $config "hostPort" (dict "enable" (dig "plugins" "portmap" true .Values.cni)) }}
{{- $ovs := .Values.ovs | default dict }}
{{- with .Values.ovsBridge | default $ovs.bridgeName }}
{{- $_ := set $config "ovsBridge" . }}
{{- end }}
{{- $_ := set $config "ovsDatapathType" (.Values.ovsDatapathType | default "system") }}
{{- if eq .Values.datapath "ovs" }}
{{- $_ := set $config "ovs" (pick $ovs "maxConnections" "maxPolicyFlows" "tcpIdleTimeout" "udpIdleTimeout") }}
{{- end }}
{{- /* The rest of ipsec is a secret key, and settings of Antrea's controller. */}}
{{- with (.Values.ipsec).authenticationMode }}
{{- $_ := set $config "ipsec" (dict "authenticationMode" .) }}
{{- end }}
{{- toYaml $config }}
{{- end }}
