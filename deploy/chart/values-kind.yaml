# A trial on Kind, with the cluster, database and bucket of deploy/kind.
image:
  repository: caisson
  tag: dev
  pullPolicy: Never

secrets:
  worker: caisson-store

settings:
  api:
    # It is reached only by `kubectl port-forward`, which encrypts.
    behind_tls_proxy: true
  cluster:
    allow_emulation: true
  store:
    url: s3://caisson
    endpoint: http://seaweedfs:8333
  vmm:
    # Every node would otherwise offer the whole host's.
    memory_mib: 2048

# Kind has no metrics server.
api: &single
  replicas: 1
  autoscaling: {enabled: false}
  resources:
    requests: {cpu: 100m}
scheduler: *single
vault: *single

worker:
  vmm: &small
    resources:
      requests: {cpu: 100m}
  netgw: *small

networkPolicy:
  workerEgress:
    - to: [{podSelector: {matchLabels: {app: seaweedfs}}}]
      ports: [{port: 8333}]
