{{- if .Values.agent.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "fabwatch.name" . }}-agent
  labels: {{- include "fabwatch.labels" (list . "agent") | nindent 4 }}
data:
  agent.toml: |
    {{- include "fabwatch.agentConfig" . | nindent 4 }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "fabwatch.name" . }}-agent
  labels: {{- include "fabwatch.labels" (list . "agent") | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "fabwatch.selector" (list . "agent") | nindent 6 }}
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels: {{- include "fabwatch.labels" (list . "agent") | nindent 8 }}
      annotations:
        checksum/config: {{ include "fabwatch.agentConfig" . | sha256sum | quote }}
    spec:
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      enableServiceLinks: false
      {{- with .Values.agent.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.agent.journalGroup }}
      securityContext:
        supplementalGroups: [{{ int . }}]
      {{- end }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.agent.nodeSelector }}
      tolerations: {{ toJson .Values.agent.tolerations }}
      containers:
        - name: agent
          image: {{ include "fabwatch.image" . }}
          args: [agent, --config, /etc/fabwatch/agent.toml]
          # NVIDIA's runtime then shows it every GPU, and takes none from a job.
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
          envFrom: {{ toJson .Values.agent.envFrom }}
          resources: {{ toJson .Values.agent.resources }}
          securityContext: {{ toJson .Values.agent.securityContext }}
          volumeMounts:
            - {name: config, mountPath: /etc/fabwatch, readOnly: true}
            - {name: state, mountPath: /var/lib/fabwatch}
            {{- if .Values.agent.journalGroup }}
            - {name: journal, mountPath: /var/log/journal, readOnly: true}
            - {name: volatile-journal, mountPath: /run/log/journal, readOnly: true}
            - {name: machine-id, mountPath: /etc/machine-id, readOnly: true}
            {{- end }}
            {{- range .Values.agent.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: config
          configMap:
            name: {{ include "fabwatch.name" . }}-agent
        - {{ toJson (merge (dict "name" "state") (.Values.agent.state | default (dict "emptyDir" dict))) }}
        {{- if .Values.agent.journalGroup }}
        - {name: journal, hostPath: {path: /var/log/journal}}
        - {name: volatile-journal, hostPath: {path: /run/log/journal}}
        - {name: machine-id, hostPath: {path: /etc/machine-id, type: File}}
        {{- end }}
        {{- range .Values.agent.volumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
