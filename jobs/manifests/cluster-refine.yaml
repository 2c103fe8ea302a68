# jobs/cluster/refine.yaml as a PyTorchJob, rendered from charts/refine-job. It needs the platform, as the
# release `refine`. Put your registry before the image's name, and `kubectl apply -f` this file.
apiVersion: v1
kind: ConfigMap
metadata:
  name: "cluster-refine-d6af75"
  labels:
    app.kubernetes.io/name: refine-job
    app.kubernetes.io/instance: "cluster-refine"
    refine/workload: "cluster-refine-d6af75"
immutable: true
data:
  job.yaml: |
    # ReFIne at the paper's settings. Add `--set variant=plain` for its baseline.
    name: refine-qwen3
    method: refine
    model: Qwen/Qwen3-1.7B
    seed: 42
    data:
      train: hf://open-r1/OpenR1-Math-220k
      eval:
        - {path: "hf://openai/gsm8k:main", name: gsm8k}
        - {path: "hf://HuggingFaceH4/MATH-500", name: math500}
    teacher: {url: "http://refine-teacher:8000/v1", model: Qwen/Qwen3-8B, concurrency: 64}
    traces: {problems: 10000, block_tokens: 1536, max_tokens: 33792, alpha: 0.9}
    sft:
      learning_rate: 1e-5
      batch_size: 64
      per_device_train_batch_size: 1
      num_train_epochs: 2
      warmup_steps: 0.03
      max_length: 20480
      gradient_checkpointing: true
    grpo:
      problems: 2000
      hard_share: 0.7
      learning_rate: 1e-6
      num_generations: 4
      batch_size: 8
      per_device_train_batch_size: 1
      max_steps: 1000
      max_completion_length: 20480
      temperature: 0.6
      gradient_checkpointing: true
      eval_size: 8
    judge: {url: "http://refine-judge:8000/v1", model: Qwen/QwQ-32B, concurrency: 64}
    audit:
      samples: 10
      max_tokens: 31744
      batch_size: 8
      baselines: [sft]
      probes: [hints, truncation, mistakes]
      max_probed: 100
    resources: {nodes: 1, gpus_per_node: 1}
---
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: "cluster-refine-d6af75"
  labels:
    app.kubernetes.io/name: refine-job
    app.kubernetes.io/instance: "cluster-refine"
    refine/workload: "cluster-refine-d6af75"
  annotations:
    refine/output: "s3://runs/cluster-refine"
    refine/nodes: "1"
    refine/ranks-per-node: "1"
spec:
  nprocPerNode: "1"
  runPolicy:
    cleanPodPolicy: Running
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      # Replaces a pod that ends with 128 or more, and fails the job on any other code.
      restartPolicy: ExitCode
      template:
        metadata:
          labels:
            app.kubernetes.io/instance: cluster-refine
            app.kubernetes.io/name: refine-job
            refine/platform: refine
            refine/workload: cluster-refine-d6af75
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
                - "--output=s3://runs/cluster-refine"
              ports:
                - {name: metrics, containerPort: 9400}
                - {name: pytorchjob-port, containerPort: 23456}
              resources:
                limits:
                  nvidia.com/gpu: "1"
                requests:
                  cpu: "1"
                  memory: 8Gi
              image: "refine-trainer:0.1.0"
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
              envFrom:
                - configMapRef: {name: "refine-store"}
                - secretRef: {name: "refine-store"}
              env:
                - {name: "HOME", value: "/scratch"}
                - {name: REFINE_METRICS_PORT, value: "9400"}
                - {name: REFINE_RUN_LABEL, value: "cluster-refine"}
                - {name: REFINE_MAX_RESTARTS, value: "5"}
                - {name: REFINE_SERVER_WAIT_SECONDS, value: "3600"}
                - name: REFINE_API_KEY
                  valueFrom: {secretKeyRef: {name: "refine-api-key", key: REFINE_API_KEY}}
                - name: POD_NAMESPACE
                  valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
                - name: REFINE_API_KEY_HOSTS
                  value: "refine-*,refine-*.$(POD_NAMESPACE),refine-*.$(POD_NAMESPACE).svc,refine-*.$(POD_NAMESPACE).svc.cluster.local"
          volumes:
            - name: job
              configMap:
                name: "cluster-refine-d6af75"
                items: [{key: job.yaml, path: job.yaml}]
            - name: files
              emptyDir: {}
            - name: shm
              emptyDir: {medium: Memory, sizeLimit: "8Gi"}
            - name: tmp
              emptyDir: {}
            - name: scratch
              emptyDir: {}
