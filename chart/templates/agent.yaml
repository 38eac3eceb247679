{{- $agent := .Values.agent }}
{{- $container := $agent.antreaAgent }}
{{- $selector := include "seine.agentSelector" . | fromYaml }}
{{- $labels := include "seine.labels" . | fromYaml }}
{{- $annotations := dict "checksum/config" (include "seine.agentConfig" . | sha256sum) -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: seine-agent
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge dict $selector $labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  {{- with $agent.updateStrategy }}
  updateStrategy:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  template:
    metadata:
      labels:
        {{- merge dict $selector ($agent.podLabels | default dict) $labels | toYaml | nindent 8 }}
      annotations:
        {{- merge $annotations ($agent.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      serviceAccountName: seine-agent
      hostNetwork: true
      enableServiceLinks: false
      {{- range $field := list "priorityClassName" "dnsPolicy" "nodeSelector" "affinity" "tolerations" }}
      {{- with get $agent $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: seine-agent
          {{- include "seine.image" (dict "root" .) | nindent 10 }}
          command: [/usr/local/bin/seine]
          args:
            - agent
            - --config=/etc/seine/antrea-agent.conf
            {{- if eq (.Values.logFormat | default "") "json" }}
            - --log-format=json
            {{- end }}
            {{- if .Values.logVerbosity }}
            - {{ include "seine.logLevel" . }}
            {{- end }}
            {{- with $container.extraArgs }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            {{- include "seine.env" $container.extraEnv | nindent 12 }}
          ports:
            - name: api
              containerPort: {{ int $agent.apiPort }}
          # Loopback answers whichever IP families the Node has. /livez does not depend on the API
          # server, so an outage there restarts no agent.
          startupProbe:
            httpGet: {host: 127.0.0.1, port: api, path: /livez}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 300
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: api, path: /livez}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: api, path: /readyz}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 3
          {{- with $container.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            # Bidirectional mounts and the Node's sysctls are open to privileged containers only.
            privileged: true
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/seine, readOnly: true}
            - {name: state, mountPath: /var/lib/seine}
            - {name: run, mountPath: /run/seine}
            # A bpffs that the agent mounts must reach the Node, or the pins would go with the Pod.
            - {name: bpffs, mountPath: /sys/fs/bpf, mountPropagation: Bidirectional}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            - {name: cni-bin, mountPath: /host/opt/cni/bin}
            - {name: cni-conf, mountPath: /host/etc/cni/net.d}
            - {name: log, mountPath: /var/log/antrea}
            - {name: controller-token, mountPath: /var/run/secrets/seine, readOnly: true}
            {{- if eq .Values.datapath "ovs" }}
            - {name: openvswitch, mountPath: /var/run/openvswitch}
            {{- end }}
            {{- with $container.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: seine-config}
        - name: state
          hostPath: {path: /var/lib/seine, type: DirectoryOrCreate}
        - name: run
          hostPath: {path: /run/seine, type: DirectoryOrCreate}
        - name: bpffs
          hostPath: {path: /sys/fs/bpf, type: DirectoryOrCreate}
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
        - name: cni-bin
          hostPath: {path: {{ toJson .Values.cni.hostBinPath }}, type: DirectoryOrCreate}
        - name: cni-conf
          hostPath: {path: /etc/cni/net.d, type: DirectoryOrCreate}
        - name: log
          hostPath: {path: /var/log/antrea, type: DirectoryOrCreate}
        # What the agent shows the controller. The API server does not take this audience.
        - name: controller-token
          projected:
            sources:
              - serviceAccountToken: {path: token, audience: seine-controller, expirationSeconds: 3600}
        {{- if eq .Values.datapath "ovs" }}
        - name: openvswitch
          hostPath: {path: /run/seine/ovs, type: DirectoryOrCreate}
        {{- end }}
        {{- with $agent.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
