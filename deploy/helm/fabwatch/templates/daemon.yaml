apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "fabwatch.name" . }}
  labels: {{- include "fabwatch.labels" (list . "daemon") | nindent 4 }}
spec:
  # Each daemon has its own incident numbers and silences, so a pair is two releases.
  replicas: 1
  serviceName: {{ include "fabwatch.name" . }}
  # Without this, a pod that never gets ready because of a bad config is never replaced.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "fabwatch.selector" (list . "daemon") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "fabwatch.labels" (list . "daemon") | nindent 8 }}
      annotations:
        checksum/config: {{ include (print .Template.BasePath "/config.yaml") . | sha256sum | quote }}
    spec:
      serviceAccountName: {{ include "fabwatch.name" . }}
      automountServiceAccountToken: {{ not (empty (print (include "fabwatch.scheduler" .) (include "fabwatch.cordons" .))) }}
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.daemon.nodeSelector }}
      tolerations: {{ toJson .Values.daemon.tolerations }}
      securityContext:
        fsGroup: 10490
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: fabwatch
          image: {{ include "fabwatch.image" . }}
          args: [run, --config, /etc/fabwatch/fabwatch.toml]
          envFrom: {{ toJson .Values.daemon.envFrom }}
          resources: {{ toJson .Values.daemon.resources }}
          securityContext: {{ toJson .Values.daemon.securityContext }}
          ports:
            - {name: http, containerPort: 10490}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          volumeMounts:
            - {name: config, mountPath: /etc/fabwatch, readOnly: true}
            - {name: token, mountPath: /run/fabwatch, readOnly: true}
            - {name: state, mountPath: /var/lib/fabwatch}
            - {name: tmp, mountPath: /tmp}
            {{- range .Values.daemon.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: config
          configMap:
            name: {{ include "fabwatch.name" . }}
        - name: token
          secret:
            secretName: {{ include "fabwatch.tokenSecret" . }}
        - {name: tmp, emptyDir: {}}
        {{- range .Values.daemon.volumes }}
        - {{ toJson . }}
        {{- end }}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.persistence.size }}
