apiVersion: v1
kind: Service
metadata:
  name: {{ include "fabwatch.name" . }}
  labels: {{- include "fabwatch.labels" (list . "daemon") | nindent 4 }}
spec:
  selector: {{- include "fabwatch.selector" (list . "daemon") | nindent 4 }}
  ports:
    - {name: http, port: 10490, targetPort: http}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "fabwatch.name" . }}
  labels: {{- include "fabwatch.labels" (list . "daemon") | nindent 4 }}
    {{- range $name, $value := .Values.serviceMonitor.labels }}
    {{ $name }}: {{ quote $value }}
    {{- end }}
spec:
  selector:
    matchLabels: {{- include "fabwatch.selector" (list . "daemon") | nindent 6 }}
  endpoints:
    - port: http
      interval: {{ .Values.serviceMonitor.interval }}
      # A pod's address changes at each restart, which would start every series anew.
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_namespace, __meta_kubernetes_pod_name]
          separator: /
          targetLabel: instance
{{- end }}
