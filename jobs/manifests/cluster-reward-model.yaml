# jobs/cluster/reward_model.yaml as a PyTorchJob, rendered from charts/refine-job. It needs the platform, as the
# release `refine`. Put your registry before the image's name, and `kubectl apply -f` this file.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: "cluster-reward-model-0e8112"
  labels:
    app.kubernetes.io/instance: cluster-reward-model
    app.kubernetes.io/name: refine-job
    refine/platform: refine
    refine/workload: cluster-reward-model-0e8112
  # It must outlast the pods, whose ranks save together after the job is deleted.
  annotations: {helm.sh/resource-policy: keep}
spec:
  podSelector: {"matchLabels":{"refine/workload":"cluster-reward-model-0e8112"}}
  policyTypes: [Ingress]
  ingress:
    # torch, NCCL and vLLM pick their ports as they start.
    - from:
        - podSelector: {"matchLabels":{"refine/workload":"cluster-reward-model-0e8112"}}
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
  name: "cluster-reward-model-0e8112"
  labels:
    app.kubernetes.io/instance: cluster-reward-model
    app.kubernetes.io/name: refine-job
    refine/platform: refine
    refine/workload: cluster-reward-model-0e8112
  # The platform makes a key that may write there, and nowhere else.
  annotations:
    refine/output: "s3://runs/cluster-reward-model"
immutable: true
data:
  job.yaml: |
    # A reward model on Anthropic's human preferences. One epoch is usual, as a second one overfits.
    name: reward-model-qwen3
    method: reward_model
    model: Qwen/Qwen3-8B
    data:
      train: "hf://Anthropic/hh-rlhf"
      eval: "hf://Anthropic/hh-rlhf"
      max_eval: 4000
    reward_model:
      learning_rate: 5e-6
      batch_size: 256
      per_device_train_batch_size: 4
      warmup_steps: 0.03
      lr_scheduler_type: cosine
      max_length: 2048
      center_rewards_coefficient: 0.01
      gradient_checkpointing: true
      eval_size: 256
    audit: {gates: [preference_accuracy_over_length>0]}
    deepspeed: zero3
    resources: {nodes: 1, gpus_per_node: 8}
---
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: "cluster-reward-model-0e8112"
  labels:
    app.kubernetes.io/instance: cluster-reward-model
    app.kubernetes.io/name: refine-job
    refine/platform: refine
    refine/workload: cluster-reward-model-0e8112
  annotations:
    refine/output: "s3://runs/cluster-reward-model"
    refine/nodes: "1"
    refine/ranks-per-node: "8"
    refine/max-restarts: "5"
    refine/start-seconds: "1800"
    refine/deadline-seconds: "1209600"
    refine/gpu-resource: "nvidia.com/gpu"
spec:
  nprocPerNode: "8"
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
            app.kubernetes.io/instance: cluster-reward-model
            app.kubernetes.io/name: refine-job
            refine/isolated: "true"
            refine/platform: refine
            refine/workload: cluster-reward-model-0e8112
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
                - "--output=s3://runs/cluster-reward-model"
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
                  nvidia.com/gpu: "8"
                requests:
                  cpu: "8"
                  ephemeral-storage: 160Gi
                  memory: 64Gi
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
                - secretRef: {name: "cluster-reward-model-0e8112-job-keys"}
              env:
                - {name: "HOME", value: "/scratch"}
                - {name: "REFINE_JOIN_SECONDS", value: "900"}
                - {name: "REFINE_STALL_SECONDS", value: "1800"}
                - {name: "REFINE_STORE_RETRY_SECONDS", value: "300"}
                - {name: REFINE_METRICS_PORT, value: "9400"}
                - {name: REFINE_GPUS, value: "8"}
                - name: REFINE_NODE_NAME
                  valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
                - {name: REFINE_RUN_LABEL, value: "cluster-reward-model"}
                - {name: REFINE_SERVER_WAIT_SECONDS, value: "3600"}
                - name: POD_NAMESPACE
                  valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
                - name: REFINE_API_KEY_HOSTS
                  value: "refine-*,refine-*.$(POD_NAMESPACE),refine-*.$(POD_NAMESPACE).svc,refine-*.$(POD_NAMESPACE).svc.cluster.local"
          volumes:
            - name: job
              configMap:
                name: "cluster-reward-model-0e8112"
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
