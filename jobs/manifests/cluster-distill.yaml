# jobs/cluster/distill.yaml as a PyTorchJob, rendered from charts/refine-job. It needs the platform, as the
# release `refine`. Put your registry before the image's name, and `kubectl apply -f` this file.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: "cluster-distill-cc721b"
  labels:
    app.kubernetes.io/instance: cluster-distill
    app.kubernetes.io/name: refine-job
    refine/platform: refine
    refine/workload: cluster-distill-cc721b
  # It must outlast the pods, whose ranks save together after the job is deleted.
  annotations: {helm.sh/resource-policy: keep}
spec:
  podSelector: {"matchLabels":{"refine/workload":"cluster-distill-cc721b"}}
  policyTypes: [Ingress]
  ingress:
    # torch, NCCL and vLLM pick their ports as they start.
    - from:
        - podSelector: {"matchLabels":{"refine/workload":"cluster-distill-cc721b"}}
    # The platform admits these too, unless its own policies are off.
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: refine-platform
              app.kubernetes.io/instance: "refine"
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: [controller, prometheus]}
      ports: [{port: 9400}]
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: "cluster-distill-cc721b"
  labels:
    app.kubernetes.io/instance: cluster-distill
    app.kubernetes.io/name: refine-job
    refine/platform: refine
    refine/workload: cluster-distill-cc721b
  # The platform makes a key that may write there, and nowhere else.
  annotations:
    refine/output: "s3://runs/cluster-distill"
immutable: true
data:
  job.yaml: |
    # On-policy distillation on GSM8K, on a GPU, from the platform's teacher on vLLM.
    name: distill-qwen3
    method: distill
    model: Qwen/Qwen3-1.7B
    teacher: {url: "http://refine-teacher:8000/v1", model: Qwen/Qwen3-8B, concurrency: 64}
    data:
      train: hf://openai/gsm8k:main
      eval: hf://openai/gsm8k:main
    distill:
      learning_rate: 1e-5
      batch_size: 64
      max_steps: 200
      max_completion_length: 4096
      gradient_checkpointing: true
    audit: {samples: 4, max_tokens: 4096, baselines: [base]}
    resources: {nodes: 1, gpus_per_node: 1}
---
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: "cluster-distill-cc721b"
  labels:
    app.kubernetes.io/instance: cluster-distill
    app.kubernetes.io/name: refine-job
    refine/platform: refine
    refine/workload: cluster-distill-cc721b
  annotations:
    refine/output: "s3://runs/cluster-distill"
    refine/nodes: "1"
    refine/ranks-per-node: "1"
    refine/max-restarts: "5"
    refine/start-seconds: "1800"
    refine/deadline-seconds: "1209600"
    refine/gpu-resource: "nvidia.com/gpu"
spec:
  nprocPerNode: "1"
  runPolicy:
    cleanPodPolicy: Running
    activeDeadlineSeconds: 1209600
  # ExitCode replaces a pod that ends with 128 or more, and fails the job on any other code.
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: ExitCode
      template:
        metadata:
          labels:
            app.kubernetes.io/instance: cluster-distill
            app.kubernetes.io/name: refine-job
            refine/isolated: "true"
            refine/platform: refine
            refine/workload: cluster-distill-cc721b
            sidecar.istio.io/inject: "false"
          annotations:
            kubectl.kubernetes.io/default-container: pytorch
            sidecar.istio.io/inject: "false"
        spec:
          terminationGracePeriodSeconds: 120
          enableServiceLinks: false
          # As process 1, the runner would miss an early SIGTERM, and have to collect orphans.
          shareProcessNamespace: true
          automountServiceAccountToken: false
          serviceAccountName: "refine-job"
          securityContext:
            fsGroup: 10001
            fsGroupChangePolicy: OnRootMismatch
            runAsGroup: 10001
            runAsNonRoot: true
            runAsUser: 10001
            seccompProfile:
              type: RuntimeDefault
          containers:
            - name: pytorch
              args:
                - run
                - /etc/refine/job.yaml
                - "--output=s3://runs/cluster-distill"
              ports:
                - {name: metrics, containerPort: 9400}
                - {name: pytorchjob-port, containerPort: 23456}
              # The runner ends a run that stands still. This is for a runner that is frozen itself.
              livenessProbe:
                httpGet: {path: /healthz, port: metrics}
                periodSeconds: 10
                timeoutSeconds: 10
                failureThreshold: 186
              resources:
                limits:
                  nvidia.com/gpu: "1"
                requests:
                  cpu: "1"
                  ephemeral-storage: 20Gi
                  memory: 8Gi
              image: "refine-trainer:0.2.0"
              imagePullPolicy: IfNotPresent
              command: [refine]
              workingDir: /job
              terminationMessagePolicy: FallbackToLogsOnError
              securityContext:
                allowPrivilegeEscalation: false
                capabilities:
                  drop:
                  - ALL
                readOnlyRootFilesystem: true
              volumeMounts:
                - {name: job, mountPath: /etc/refine}
                - {name: files, mountPath: /job}
                - {name: shm, mountPath: /dev/shm}
                - {name: scratch, mountPath: /scratch}
                - {name: tmp, mountPath: /tmp}
                - {name: authorities, mountPath: /etc/refine-authorities}
              envFrom:
                - configMapRef: {name: "refine-store"}
                - secretRef: {name: "cluster-distill-cc721b-job-keys"}
              env:
                - {name: "HOME", value: "/scratch"}
                - {name: "REFINE_JOIN_SECONDS", value: "900"}
                - {name: "REFINE_STALL_SECONDS", value: "1800"}
                - {name: "REFINE_STORE_RETRY_SECONDS", value: "300"}
                - {name: REFINE_METRICS_PORT, value: "9400"}
                - {name: REFINE_GPUS, value: "1"}
                - name: REFINE_NODE_NAME
                  valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
                - {name: REFINE_RUN_LABEL, value: "cluster-distill"}
                - {name: REFINE_SERVER_WAIT_SECONDS, value: "3600"}
                - name: POD_NAMESPACE
                  valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
                - name: REFINE_API_KEY_HOSTS
                  value: "refine-*,refine-*.$(POD_NAMESPACE),refine-*.$(POD_NAMESPACE).svc,refine-*.$(POD_NAMESPACE).svc.cluster.local"
          volumes:
            - name: job
              configMap:
                name: "cluster-distill-cc721b"
                items: [{key: job.yaml, path: job.yaml}]
            - name: files
              emptyDir: {}
            - name: shm
              emptyDir: {medium: Memory, sizeLimit: "8Gi"}
            - name: tmp
              emptyDir: {}
            - name: authorities
              configMap: {name: "refine-authorities", optional: true}
            - name: scratch
              emptyDir: {}
