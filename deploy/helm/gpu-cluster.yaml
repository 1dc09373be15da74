# Values for a GPU cluster: an agent on each GPU host, your own broker, and jobs from Kubernetes.
config:
  fabric: compute
  collector:
    - type: mqtt
      url: mqtt://mosquitto:1883
  scheduler:
    - type: kubernetes

agent:
  enabled: true
  config:
    agent:
      url: mqtt://mosquitto:1883
  runtimeClassName: nvidia
  nodeSelector:
    nvidia.com/gpu.present: "true"

serviceMonitor:
  enabled: true
