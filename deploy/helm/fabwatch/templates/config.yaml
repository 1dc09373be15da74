apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "fabwatch.name" . }}
  labels: {{- include "fabwatch.labels" (list . "daemon") | nindent 4 }}
data:
  fabwatch.toml: |
    {{- include "fabwatch.config" . | nindent 4 }}
  {{- range $name, $text := .Values.files }}
  {{ quote $name }}: {{ quote $text }}
  {{- end }}
