# Refine's own images, for model servers and for jobs, are REGISTRY/NAME:TAG. See `make images`.
image:
  registry: ""
  # By default the chart's appVersion.
  tag: ""
  # By image, such as {refine: "sha256:...", refine-trainer: "sha256:..."}. Other images take theirs
  # after an @.
  digests: {}
  pullPolicy: IfNotPresent
# Names of Secrets, for this chart's pods and for jobs.
imagePullSecrets: []
# A Secret with HF_TOKEN, for gated models.
hubTokenSecret: ""
# A Secret with REFINE_API_KEY, which every model server asks for. By default one is generated.
apiKeySecret: ""
# Certificates in PEM that jobs and model servers trust beside the public ones:
#   --set-file authorities=ca.crt
authorities: ""
# Jobs and model servers reach https:// addresses through it, such as http://proxy.example:3128.
proxy:
  url: ""
  # Hosts and domains to reach directly, beside the cluster's own, such as [.corp.example].
  except: []

store:
  # Where jobs keep their runs, and where `refine submit` puts local files.
  runs: s3://runs
  uploads: s3://data/uploads
  # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, for people. For MinIO, one is
  # generated, and each job gets a key of its own. With an outside S3, jobs get this one.
  secret: ""
  # The same for model servers, which only read. For MinIO, one is generated.
  readSecret: ""
  # For an outside S3, with minio.enabled=false. An empty address is AWS.
  endpoint: ""
  region: ""

minio:
  enabled: true
  # Silo is a maintained build of MinIO. Any other image needs `silo` or `minio`, and `sh` with the
  # usual tools.
  image: docker.io/pgsty/silo:RELEASE.2026-11-12T00-00-00Z
  # Buckets to make, beside those of store.runs and store.uploads.
  buckets: []
  # The claim is kept when the chart is uninstalled. An empty class is the cluster's default.
  volume: {size: 500Gi, storageClass: "", existingClaim: ""}
  # Give it a class above the jobs', so that none of them takes its place.
  priorityClassName: ""
  # A drain of its node then waits until you move it.
  disruptionBudget: true
  resources:
    requests: {cpu: 250m, memory: 512Mi}
  nodeSelector: {}
  tolerations: []

# It makes the generated Secrets and each job's keys. It runs in the store's pod, and only with an
# outside S3 in a pod of its own.
issuer:
  resources:
    requests: {cpu: 20m, memory: 192Mi}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []

# Who gets the Role RELEASE-submitter, as a RoleBinding's subjects, such as [{kind: Group, name: ml}].
submitters: []

# For a cloud identity, such as {eks.amazonaws.com/role-arn: "arn:aws:iam::111122223333:role/jobs"}.
serviceAccounts:
  job: {annotations: {}}
  server: {annotations: {}}

# It fails jobs that hold GPUs in vain, and exports every job's state. `helm test` takes its
# resources and its nodes.
controller:
  resources:
    requests: {cpu: 50m, memory: 128Mi}
  # By default, these three are the store's.
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []

networkPolicy:
  enabled: true
  # Who else may call the model servers, the store, and Grafana, as a NetworkPolicy's `from`. Such as
  #   [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: shop}}}]
  modelClients: []
  storeClients: []
  grafanaClients: []
  # Who else may scrape the metrics, and query this Prometheus.
  monitors: []

# Model servers by name. Each is at http://RELEASE-NAME:8000/v1, and takes modelDefaults' keys.
#   teacher: {model: Qwen/Qwen3-8B}
#   judge: {model: Qwen/QwQ-32B, gpus: 2, args: [--max-model-len=32768]}
#   inference: {model: "s3://runs/gsm8k/grpo/model", servedName: gsm8k}
#   careful: {model: "s3://runs/gsm8k", servedName: gsm8k, abstain: true}
models: {}
modelDefaults:
  # A hub name or s3://BUCKET/PATH.
  model: ""
  # What requests call it; by default `model`.
  servedName: ""
  # Answer only where the audit's guarantee holds, as in docs/serving.md. `model` is then a run.
  abstain: false
  # vllm, or transformers for a CPU.
  engine: vllm
  # Of each replica, which spreads the model over them. By default 1 for vllm, and else 0.
  gpus: null
  gpuResource: nvidia.com/gpu
  # 0 frees the GPUs.
  replicas: 1
  # For `vllm serve` or `transformers serve`. With abstain, only those that keep the sampling.
  args: []
  # Further variables by name.
  env: {}
  # By default refine-server with GPUs, and refine without.
  imageName: ""
  # How long it may take to download and load.
  startupSeconds: 3600
  # The size of /dev/shm.
  sharedMemory: 8Gi
  # An existing claim that keeps downloads from the hub between restarts.
  modelCacheClaim: ""
  # Unless they name ephemeral-storage, it requests room for the model on the node's disk: 40Gi for
  # each GPU, 5Gi without any, and 2Gi if the claim above holds the model.
  resources:
    requests: {cpu: "1", memory: 4Gi}
  # A Kueue LocalQueue, in which each replica waits for quota. If its ClusterQueue does not cover
  # ephemeral-storage, request 0 of that.
  queue: ""
  # For the Deployment and its pods.
  labels: {}
  priorityClassName: ""
  schedulerName: ""
  runtimeClassName: ""
  nodeSelector: {}
  tolerations: []

# It scrapes this release's jobs and model servers, and evaluates the alerts.
prometheus:
  enabled: true
  image: quay.io/prometheus/prometheus:v3.13.5
  # It drops the oldest data at this age, or before its volume is full.
  retention: 30d
  # Such as 15GB. By default four fifths of volume.size.
  retentionSize: ""
  # Where alerts are sent, as HOST:PORT. Without one, they show in Prometheus and Grafana only.
  alertmanagers: []
  # The claim is kept when the chart is uninstalled.
  volume: {size: 20Gi, storageClass: "", existingClaim: ""}
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []

# It keeps nothing: its data source and dashboards come from this chart.
grafana:
  enabled: true
  image: docker.io/grafana/grafana:12.4.0
  # A Secret with `password`, for the user admin. By default one is generated.
  secret: ""
  # The address of your own Prometheus, with prometheus.enabled=false.
  prometheusUrl: ""
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []

monitoring:
  # Keep it below 45, which is how long an ending job waits for a last scrape.
  scrapeSeconds: 15
  # An alert fires after this long without progress, or without a new checkpoint.
  stalledMinutes: 30
  staleCheckpointMinutes: 120
  # And after this long with GPUs that do next to nothing.
  idleGpuMinutes: 60
  # For a cluster with its own Prometheus operator and Grafana. `labels` are what they select by.
  podMonitor: {enabled: false, labels: {}}
  prometheusRule: {enabled: false, labels: {}}
  dashboards:
    enabled: false
    labels: {grafana_dashboard: "1"}

# These two meet the `restricted` pod security standard.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
