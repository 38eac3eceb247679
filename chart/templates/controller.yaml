{{- $controller := .Values.controller }}
{{- $container := $controller.antreaController }}
{{- $selector := include "seine.controllerSelector" . | fromYaml }}
{{- $labels := include "seine.labels" . | fromYaml }}
{{- $annotations := dict "checksum/config" (include "seine.controllerConfig" . | sha256sum) -}}
apiVersion: v1
kind: Service
metadata:
  name: seine
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "seine.labels" . | nindent 4 }}
spec:
  selector:
    {{- toYaml $selector | nindent 4 }}
  ports:
    - {name: api, port: 443, targetPort: api}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: seine-controller
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge dict $selector $labels | toYaml | nindent 4 }}
spec:
  replicas: {{ int $controller.replicas }}
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  # An old Pod goes first, since there may be no other Node with the port free.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels:
        {{- merge dict $selector ($controller.podLabels | default dict) $labels | toYaml | nindent 8 }}
      annotations:
        {{- merge $annotations ($controller.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      serviceAccountName: seine-controller
      hostNetwork: true
      enableServiceLinks: false
      {{- range $field := list "priorityClassName" "nodeSelector" "affinity" }}
      {{- with get $controller $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      tolerations:
        # A new cluster's Nodes have these until their agents serve, and agents need a controller.
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoSchedule}
        - {key: node.kubernetes.io/network-unavailable, operator: Exists, effect: NoSchedule}
        {{- with $controller.tolerations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: seine-controller
          {{- include "seine.image" (dict "root" . "image" .Values.controllerImage) | nindent 10 }}
          command: [/usr/local/bin/seine]
          args:
            - controller
            - --config=/etc/seine/antrea-controller.conf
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
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            {{- include "seine.env" $container.extraEnv | nindent 12 }}
          ports:
            # The scheduler puts no two Pods with the same host port on a Node.
            - name: api
              containerPort: {{ int $controller.apiPort }}
              hostPort: {{ int $controller.apiPort }}
          # There is no TLS until the CA has been read, and a restart would not hasten the API server.
          startupProbe:
            httpGet: {scheme: HTTPS, host: 127.0.0.1, port: api, path: /livez}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 600
          livenessProbe:
            httpGet: {scheme: HTTPS, host: 127.0.0.1, port: api, path: /livez}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {scheme: HTTPS, host: 127.0.0.1, port: api, path: /readyz}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 3
          {{- with $container.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/seine, readOnly: true}
            - {name: run, mountPath: /run/seine}
      volumes:
        # For the socket that the seine command asks.
        - name: run
          emptyDir: {}
        - name: config
          configMap: {name: seine-config}
