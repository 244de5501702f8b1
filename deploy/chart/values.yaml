# docs/operating/kubernetes.md has the steps, and the Secrets to make first.

image:
  # Build it from deploy/Dockerfile.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The names of Secrets that you make.
secrets:
  # The key `url`, a PostgreSQL URL.
  database: caisson-database
  # The key `ca.crt`, the database's authority, unless that is a public one. Other keys, as for
  # sslcert and sslkey in the URL, are files in /caisson/database too.
  databaseTls: ""
  # The api's certificate, of type kubernetes.io/tls. Without it, settings.api.behind_tls_proxy must
  # say that something else ends TLS.
  tls: ""
  # Each is one folder from `caisson cluster init`.
  api: caisson-api-keys
  scheduler: caisson-scheduler-keys
  vault: caisson-vault-keys
  # The key `token`, from `caisson worker token`. Workers wait until it exists.
  join: caisson-join
  # Variables for workers, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
  worker: ""
  # Variables for the vault, such as CAISSON_NETGW_UPSTREAM_PROXY with a login.
  vaultEnv: ""

# Caisson's settings, as in docs/operating/settings.md. Whoever can read pods can read these.
settings:
  store:
    url: ""

api:
  # Without autoscaling the number of replicas, and with it the least.
  replicas: 2
  autoscaling: {enabled: true, maxReplicas: 10, cpuPercent: 70}
  # A replica uses about one core at most.
  resources:
    requests: {cpu: 500m, memory: 256Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}

scheduler:
  replicas: 2
  autoscaling: {enabled: true, maxReplicas: 4, cpuPercent: 70}
  resources:
    requests: {cpu: 500m, memory: 256Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}

vault:
  replicas: 2
  autoscaling: {enabled: true, maxReplicas: 4, cpuPercent: 70}
  resources:
    requests: {cpu: 500m, memory: 256Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}
  # For netgw.upstream_ca, with which it verifies token servers.
  extraVolumes: []
  extraVolumeMounts: []

worker:
  # On the node. It holds the worker's identity and its sandboxes' disks.
  dataDir: /var/lib/caisson
  runtimeDir: /run/caisson
  # How long a pod that is stopping may take to move its sandboxes.
  leaveSeconds: 900
  # Workers that an upgrade replaces at once.
  maxUnavailable: 1
  # With OnDelete, you choose when each worker is replaced.
  updateStrategy: RollingUpdate
  # VMs run outside the pod's cgroup, so these count only the services.
  vmm:
    resources:
      requests: {cpu: 500m, memory: 512Mi}
  netgw:
    resources:
      requests: {cpu: 500m, memory: 256Mi}
  nodeSelector:
    caisson/worker: "true"
  tolerations:
    - {key: caisson/worker, operator: Exists, effect: NoSchedule}
  priorityClassName: ""
  podAnnotations: {}
  serviceAccountAnnotations: {}
  # For both containers, as for netgw.upstream_ca or vmm.firecracker_dir.
  extraVolumes: []
  extraVolumeMounts: []

migration:
  deadlineSeconds: 3600

service:
  type: ClusterIP
  annotations: {}

# For REST, E2B's protocol and sandboxes' ports. Public gRPC is on the Service alone.
ingress:
  enabled: false
  className: ""
  annotations: {}
  # Add *.DOMAIN if settings.api.ingress_url is https://DOMAIN.
  hosts: []
  # As in an Ingress's spec. It is needed unless something else ends the clients' TLS.
  tls: []

networkPolicy:
  enabled: true
  # Peers that may call the api. With none, anyone may.
  apiFrom: []
  # Peers that may read metrics. With none, no one may.
  metricsFrom: []
  # Egress rules of the scheduler and the vault.
  databaseEgress:
    - ports: [{port: 5432}]
  # Workers may reach public IPv4 addresses. Add rules for a private bucket, mirror or proxy, and
  # for settings.netgw.allow_private. On EKS, use no `except` in any of these rules.
  workerEgress: []
  # The vault may reach port 443 of public IPv4 addresses. Add rules for a proxy, or for other
  # token servers.
  vaultEgress: []
  # Egress rules of every service, as for settings.otlp_endpoint.
  extraEgress: []
