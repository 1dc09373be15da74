{{/* Short enough for a StatefulSet's pod labels. */}}
{{- define "fabwatch.name" -}}
{{- $name := ternary .Release.Name (printf "%s-fabwatch" .Release.Name) (contains "fabwatch" .Release.Name) -}}
{{- $name | trunc 46 | trimSuffix "-" -}}
{{- end }}

{{/* These two take the root and a component. */}}
{{- define "fabwatch.selector" -}}
app.kubernetes.io/name: fabwatch
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "fabwatch.labels" -}}
{{ include "fabwatch.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "fabwatch.image" -}}
{{ printf "%s:%v" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
{{- end }}

{{- define "fabwatch.tokenSecret" -}}
{{ .Values.tokenSecret | default (include "fabwatch.name" .) }}
{{- end }}

{{- define "fabwatch.config" -}}
{{- $access := .Values.config.access | default dict }}
{{- range list "protect_metrics" "tls_cert" "token_file" "token_env" }}
{{- if get $access . }}
{{- fail (printf "config.access.%s does not suit this chart: the probes use plain HTTP with no token, and the token comes from tokenSecret" .) }}
{{- end }}
{{- end }}
{{- $own := dict "listen" "0.0.0.0:10490" "state_dir" "/var/lib/fabwatch" "access" (dict "token_file" "/run/fabwatch/token") }}
{{- mergeOverwrite (deepCopy .Values.config) $own | toToml }}
{{- end }}

{{- define "fabwatch.agentConfig" -}}
{{- $_ := required "agent.enabled needs the broker's address in agent.config.agent.url" (dig "agent" "url" "" .Values.agent.config) }}
{{- mergeOverwrite (pick .Values.config "fabric" "interval") .Values.agent.config | toToml }}
{{- end }}

{{/* The settings of the scheduler that reads this cluster, as YAML, or nothing. */}}
{{- define "fabwatch.scheduler" -}}
{{- range .Values.config.scheduler }}
{{- if and (eq .type "kubernetes") (not (or .url .kubeconfig .context)) }}{{ toYaml . }}{{ break }}{{ end }}
{{- end }}
{{- end }}

{{/* Not empty if an actuator cordons this cluster's nodes with the pod's own account. */}}
{{- define "fabwatch.cordons" -}}
{{- $elsewhere := false }}
{{- range concat (.Values.config.scheduler | default list) (.Values.config.actuator | default list) }}
{{- if and (eq .type "kubernetes") (or .url .kubeconfig .context .token_file) }}{{ $elsewhere = true }}{{ end }}
{{- end }}
{{- range .Values.config.actuator }}
{{- if and (eq .type "kubernetes") (not $elsewhere) }}true{{ end }}
{{- end }}
{{- end }}
