{{- if not .Values.tokenSecret }}
{{- $old := lookup "v1" "Secret" .Release.Namespace (include "fabwatch.name" .) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "fabwatch.name" . }}
  labels: {{- include "fabwatch.labels" (list . "daemon") | nindent 4 }}
data:
  token: {{ dig "data" "token" (randAlphaNum 32 | b64enc) $old | quote }}
{{- end }}
