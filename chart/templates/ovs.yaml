{{- if eq .Values.datapath "ovs" }}
{{- /* Apart from the agent, and blind to its config: a Node's Pods have no network while this restarts. */}}
{{- $agent := .Values.agent }}
{{- $container := $agent.antreaOVS | default dict }}
{{- $selector := include "seine.ovsSelector" . | fromYaml }}
{{- $labels := include "seine.labels" . | fromYaml }}
{{- $runDir := "/var/run/openvswitch" }}
{{- $check := list "/usr/local/bin/seine" "ovs" "check" (printf "--run-dir=%s" $runDir) }}
{{- if and (include "seine.proxyEnabled" .) .Values.antreaProxy.proxyAll (not .Values.kubeAPIServerOverride) }}
{{- fail "antreaProxy.proxyAll with datapath=ovs needs kubeAPIServerOverride, also beside kube-proxy: an agent and a switch that restart together would wait for each other" }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: seine-ovs
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge dict $selector $labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  {{- with (.Values.ovs).updateStrategy }}
  updateStrategy:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  template:
    metadata:
      labels:
        {{- merge dict $selector $labels | toYaml | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      hostNetwork: true
      enableServiceLinks: false
      {{- range $field := list "priorityClassName" "nodeSelector" "affinity" "tolerations" }}
      {{- with get $agent $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: seine-ovs
          {{- include "seine.image" (dict "root" .) | nindent 10 }}
          command: [/usr/local/bin/seine]
          args:
            - ovs
            - run
            - --run-dir={{ $runDir }}
            - --datapath-type={{ .Values.ovsDatapathType | default "system" }}
            {{- if eq (.Values.logFormat | default "") "json" }}
            - --log-format=json
            {{- end }}
            {{- with $container.extraArgs }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          env:
            # For Open vSwitch's tools under `kubectl exec`.
            - {name: OVS_RUNDIR, value: {{ $runDir }}}
            {{- include "seine.env" $container.extraEnv | nindent 12 }}
          # The check passes while the switch waits for its flows. One that commits a large bundle
          # answers late, so only five minutes of silence count as a hang.
          startupProbe:
            exec: {command: {{ toJson $check }}}
            periodSeconds: 1
            timeoutSeconds: 15
            failureThreshold: 300
          # A rollout goes on to the next Node only once this one forwards again.
          readinessProbe:
            exec: {command: {{ append $check "--forwarding" | toJson }}}
            periodSeconds: 5
            timeoutSeconds: 15
          livenessProbe:
            exec: {command: {{ toJson $check }}}
            periodSeconds: 30
            timeoutSeconds: 15
            failureThreshold: 10
          {{- with $container.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            # The userspace datapath opens the Node's /dev/net/tun.
            privileged: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: openvswitch, mountPath: {{ $runDir }}}
      volumes:
        # Under /run: the database describes links, and must not outlive them.
        - name: openvswitch
          hostPath: {path: /run/seine/ovs, type: DirectoryOrCreate}
{{- end }}
