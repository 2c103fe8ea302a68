# jobs/cluster/grpo.yaml as a PyTorchJob, rendered from charts/refine-job. It needs the platform, as the
# release `refine`. Put your registry before the image's name, and `kubectl apply -f` this file.
apiVersion: v1
kind: ConfigMap
metadata:
  name: "cluster-grpo-75d2bd"
  labels:
    app.kubernetes.io/name: refine-job
    app.kubernetes.io/instance: "cluster-grpo"
    refine/workload: "cluster-grpo-75d2bd"
immutable: true
data:
  job.yaml: |
    # GRPO on GSM8K, on a GPU.
    name: grpo-qwen3
    method: grpo
    model: Qwen/Qwen3-1.7B
    data:
      train: hf://openai/gsm8k:main
      eval: hf://openai/gsm8k:main
    grpo:
      rewards: [accuracy, {function: think_format, weight: 0.1}]
      learning_rate: 1e-6
      num_generations: 8
      batch_size: 64
      max_steps: 500
      max_completion_length: 4096
      gradient_checkpointing: true
    audit: {samples: 4, max_tokens: 4096, baselines: [base]}
    resources: {nodes: 1, gpus_per_node: 1}
---
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: "cluster-grpo-75d2bd"
  labels:
    app.kubernetes.io/name: refine-job
    app.kubernetes.io/instance: "cluster-grpo"
    refine/workload: "cluster-grpo-75d2bd"
  annotations:
    refine/output: "s3://runs/cluster-grpo"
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
            app.kubernetes.io/instance: cluster-grpo
            app.kubernetes.io/name: refine-job
            refine/platform: refine
            refine/workload: cluster-grpo-75d2bd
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
                - "--output=s3://runs/cluster-grpo"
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
                - {name: REFINE_RUN_LABEL, value: "cluster-grpo"}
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
                name: "cluster-grpo-75d2bd"
                items: [{key: job.yaml, path: job.yaml}]
            - name: files
              emptyDir: {}
            - name: shm
              emptyDir: {medium: Memory, sizeLimit: "8Gi"}
            - name: tmp
              emptyDir: {}
            - name: scratch
              emptyDir: {}
