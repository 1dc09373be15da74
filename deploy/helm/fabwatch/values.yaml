# No image is published: build deploy/Dockerfile, and push it where your cluster can pull it.
image:
  repository: fabwatch
  tag: ""  # The chart's appVersion.
  pullSecrets: []

# fabwatch.toml, as YAML. The chart sets listen, state_dir and the token, and adds the permissions
# that a kubernetes scheduler needs. Without external_url, alerts link to the pod.
config:
  fabric: default
  collector:
    - type: emulator

# Files beside the config, by name, such as a cabling plan: --set-file 'files.cabling\.csv=PATH'
files: {}

# A Secret with the key `token`. Without one, the chart makes a token and keeps it over upgrades.
# Tools that only render the chart, such as Argo CD, would make a new one each time.
tokenSecret: ""

persistence:
  size: 12Gi  # History takes up to 10 GiB, unless config.history.budget says otherwise.
  storageClass: ""

daemon:
  # Secrets as variables, for url_env, password_env and the like: [{secretRef: {name: NAME}}]
  envFrom: []
  volumes: []
  volumeMounts: []
  resources:
    requests: {cpu: 250m, memory: 512Mi}
  nodeSelector: {}
  tolerations: []
  securityContext: &unprivileged
    runAsNonRoot: true
    runAsUser: 10490
    runAsGroup: 10490
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}
    seccompProfile: {type: RuntimeDefault}

# The agent runs on every GPU host. It uses the host's network, to see the host's interfaces and
# name.
agent:
  enabled: false
  config: {}  # agent.toml, as YAML. It needs agent.url, and takes fabric and interval from above.
  runtimeClassName: ""  # For NVLink and PCIe, a class that brings nvidia-smi, such as nvidia.
  # For a log collector with journal = true: the host's id of the group systemd-journal.
  journalGroup: null
  state: {}  # The volume for its positions in logs, such as a hostPath. The default is an emptyDir.
  envFrom: []
  volumes: []
  volumeMounts: []
  resources:
    requests: {cpu: 20m, memory: 128Mi}
  nodeSelector: {}
  tolerations:
    - operator: Exists
      effect: NoSchedule
  securityContext: *unprivileged

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}  # The labels by which your Prometheus selects ServiceMonitors.
