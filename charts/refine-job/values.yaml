# The job file's text: --set-file job=FILE. Its `resources` say how many pods and GPUs there are.
job: ""
# Changes to it, as for `refine run --set`, such as [data.train=s3://data/train.jsonl].
overrides: []
# Where the run is stored. By default the job's own `output` if that is on S3, and else a folder
# with this release's name where the platform keeps runs.
output: ""
# Further files by their path, such as reward code, in the job's working folder; 1 MB in all.
# On the command line: --set-file 'files.rewards\.py=rewards.py'
files: {}

# pytorchjob (Kubeflow's training operator), trainjob (Kubeflow Trainer 2) or job (no operator).
launcher: pytorchjob
# In place of the job's resources.nodes and resources.gpus_per_node.
nodes: null
gpusPerNode: null
gpuResource: nvidia.com/gpu
# Each pod's `requests` and `limits`, beside its GPUs. By default it requests one CPU, 8Gi of memory
# and 20Gi of the node's disk for each GPU, or one CPU, 4Gi and 5Gi without any.
resources: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
schedulerName: ""
runtimeClassName: ""
# A Kueue LocalQueue, in which the job waits until all of its pods fit. If its ClusterQueue does not
# cover ephemeral-storage, request 0 of that.
queue: ""
# For the job's objects and its pods, such as a team's or kueue.x-k8s.io/priority-class.
labels: {}

# The release of refine-platform in this namespace. Empty values below come from it. Where Helm
# cannot see the cluster, as in Argo CD, set `output`, image.registry, and image.tag or image.digest.
platform: refine
image:
  # REGISTRY in REGISTRY/NAME:TAG.
  registry: null
  # By default refine-trainer with GPUs, and refine without.
  name: ""
  tag: ""
  # sha256:..., which the node then pulls in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
# Names of Secrets.
imagePullSecrets: []
# A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, in place of the job's own key.
storeSecret: ""
# A Secret with REFINE_API_KEY. It goes only to the platform's model servers, unless
# env.REFINE_API_KEY_HOSTS lists other hosts.
apiKeySecret: ""
# A Secret with HF_TOKEN, for gated models and data sets.
hubTokenSecret: ""
# In place of the platform's for jobs. Its token is mounted only if one is named here.
serviceAccountName: ""

# The size of /dev/shm, which NCCL uses. What it holds counts as the pod's memory.
sharedMemory: 8Gi
# Holds checkpoints on their way to the store, and downloads.
scratch:
  # How much of the node's own disk it requests and may use, or the volume's size.
  size: ""
  # Makes it a volume of this class that ends with the pod.
  storageClass: ""
# An existing claim for downloads from the hub. Several nodes need ReadWriteMany.
modelCacheClaim: ""

# Time between SIGTERM and SIGKILL. By default the job's checkpoint.grace_seconds, and 20 more.
gracePeriodSeconds: null
# The job fails once a pod was restarted this often in a row, and nothing new was stored.
maxRestarts: 5
# The job fails if a pod has had a node for this long, and has not started.
startSeconds: 1800
# How long the pods wait for each other, before they are restarted.
joinSeconds: 900
# How long the run may stand still, before its pods are restarted.
stallSeconds: 1800
# The job fails after this long in any case: 14 days. Time in a queue does not count.
deadlineSeconds: 1209600
# How long to wait for a model server that is still loading.
serverWaitSeconds: 3600
# Delete the job this long after its end. The run stays in the store.
ttlSecondsAfterFinished: null

# For stages with `vllm_mode: server`: one vLLM server for all, beside the first node's ranks.
rolloutServer:
  # Its GPUs, which that pod gets on top of its ranks'.
  gpus: 1
  # For `vllm serve`, such as [--max-model-len=32768].
  args: []
  # With the same defaults as the pod's.
  resources: {}

# NCCL's variables, such as {NCCL_SOCKET_IFNAME: eth0, NCCL_IB_HCA: mlx5}.
nccl: {}
rdma:
  # What the device plugin calls the network cards, such as rdma/ib, and how many a container gets.
  resource: ""
  count: 1
  # Multus networks to attach.
  networks: []

# Further variables by name, and Secrets whose keys all become variables.
env: {}
envSecrets: []
volumes: []
volumeMounts: []
podLabels: {}
podAnnotations: {}
# Lets only the job's own pods reach each other. The platform's policies admit what watches them.
networkPolicy:
  enabled: true
  # Who else may reach all their ports, as a NetworkPolicy's `from`: a rollout server of your own.
  peers: []
# An Istio sidecar would hold the pod open after the job, and come between the ranks.
istioInjection: false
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
