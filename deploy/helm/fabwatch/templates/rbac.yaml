{{- $name := include "fabwatch.name" . }}
{{- $labels := include "fabwatch.labels" (list . "daemon") }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
{{- with include "fabwatch.scheduler" . }}
{{- $namespaces := (fromYaml .).namespaces | default list | uniq }}
{{- $role := printf "%s-%s" $.Release.Namespace $name }}
{{- /* The empty namespace stands for the cluster. */}}
{{- range prepend $namespaces "" }}
{{- $kind := ternary "ClusterRole" "Role" (empty .) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $role }}
  {{- with . }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- $labels | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: {{ if . }}[pods]{{ else if $namespaces }}[nodes]{{ else }}[nodes, pods]{{ end }}
    verbs: [list, watch]
  {{- if or . (not $namespaces) }}
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims, resourceclaimtemplates]
    verbs: [list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $role }}
  {{- with . }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- $labels | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $role }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ quote $.Release.Namespace }}
{{- end }}
{{- end }}
{{- if include "fabwatch.cordons" . }}
{{- $role := printf "%s-%s-cordon" .Release.Namespace $name }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
  labels: {{- $labels | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, patch]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $role }}
  labels: {{- $labels | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $role }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ quote .Release.Namespace }}
{{- end }}
