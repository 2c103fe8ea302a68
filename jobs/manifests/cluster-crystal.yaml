# jobs/cluster/crystal.yaml as a PyTorchJob, rendered from charts/refine-job. It needs the platform, as the
# release `refine`. Put your registry before the image's name, and `kubectl apply -f` this file.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: "cluster-crystal-ff72c0"
  labels:
    app.kubernetes.io/instance: cluster-crystal
    app.kubernetes.io/name: refine-job
    refine/platform: refine
    refine/workload: cluster-crystal-ff72c0
  # It must outlast the pods, whose ranks save together after the job is deleted.
  annotations: {helm.sh/resource-policy: keep}
spec:
  podSelector: {"matchLabels":{"refine/workload":"cluster-crystal-ff72c0"}}
  policyTypes: [Ingress]
  ingress:
    # torch, NCCL and vLLM pick their ports as they start.
    - from:
        - podSelector: {"matchLabels":{"refine/workload":"cluster-crystal-ff72c0"}}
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
  name: "cluster-crystal-ff72c0"
  labels:
    app.kubernetes.io/instance: cluster-crystal
    app.kubernetes.io/name: refine-job
    refine/platform: refine
    refine/workload: cluster-crystal-ff72c0
  # The platform makes a key that may write there, and nowhere else.
  annotations:
    refine/output: "s3://runs/cluster-crystal"
immutable: true
data:
  job.yaml: |
    # Crystal at the settings of its authors' large model; what is not named here has them by default.
    # Push each data set in UnifiedQA's format. eval/experiments/crystal.py audits on all 25.
    name: crystal-t5-large
    method: crystal
    model: google-t5/t5-large
    data:
      train:
        - {name: openbookqa, path: "s3://data/unifiedqa/openbookqa/train.tsv"}
        - {name: arc_easy, path: "s3://data/unifiedqa/arc_easy/train.tsv"}
        - {name: arc_hard, path: "s3://data/unifiedqa/arc_hard/train.tsv"}
        - {name: ai2_science_elementary, path: "s3://data/unifiedqa/ai2_science_elementary/train.tsv"}
        - {name: ai2_science_middle, path: "s3://data/unifiedqa/ai2_science_middle/train.tsv"}
        - {name: commonsenseqa, path: "s3://data/unifiedqa/commonsenseqa/train.tsv"}
        - {name: qasc, path: "s3://data/unifiedqa/qasc/train.tsv"}
        - {name: piqa, path: "s3://data/unifiedqa/piqa/train.tsv"}
        - {name: social_iqa, path: "s3://data/unifiedqa/social_iqa/train.tsv"}
        - {name: winogrande_xl, path: "s3://data/unifiedqa/winogrande_xl/train.tsv"}
      eval:
        - {name: openbookqa, path: "s3://data/unifiedqa/openbookqa/dev.tsv"}
        - {name: commonsenseqa, path: "s3://data/unifiedqa/commonsenseqa/dev.tsv"}
        - {name: sciq, path: "s3://data/unifiedqa/sciq/dev.tsv"}
        - {name: copa, path: "s3://data/unifiedqa/copa/dev.tsv"}
    teacher: {url: "http://refine-teacher:8000/v1", model: Qwen/Qwen3-8B, concurrency: 64}
    imitation: {max_steps: 50000, per_device_train_batch_size: 8}
    ppo: {max_steps: 31250, per_device_train_batch_size: 8}
    judge: {url: "http://refine-judge:8000/v1", model: Qwen/QwQ-32B, concurrency: 64}
    audit: {baselines: [imitation, direct], max_probed: 500}
    checkpoint: {every_steps: 500}
    deepspeed: zero2
    resources: {nodes: 1, gpus_per_node: 8}
---
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: "cluster-crystal-ff72c0"
  labels:
    app.kubernetes.io/instance: cluster-crystal
    app.kubernetes.io/name: refine-job
    refine/platform: refine
    refine/workload: cluster-crystal-ff72c0
  annotations:
    refine/output: "s3://runs/cluster-crystal"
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
            app.kubernetes.io/instance: cluster-crystal
            app.kubernetes.io/name: refine-job
            refine/isolated: "true"
            refine/platform: refine
            refine/workload: cluster-crystal-ff72c0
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
                - "--output=s3://runs/cluster-crystal"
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
                - secretRef: {name: "cluster-crystal-ff72c0-job-keys"}
              env:
                - {name: "HOME", value: "/scratch"}
                - {name: "REFINE_JOIN_SECONDS", value: "900"}
                - {name: "REFINE_STALL_SECONDS", value: "1800"}
                - {name: "REFINE_STORE_RETRY_SECONDS", value: "300"}
                - {name: REFINE_METRICS_PORT, value: "9400"}
                - {name: REFINE_GPUS, value: "8"}
                - name: REFINE_NODE_NAME
                  valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
                - {name: REFINE_RUN_LABEL, value: "cluster-crystal"}
                - {name: REFINE_SERVER_WAIT_SECONDS, value: "3600"}
                - name: POD_NAMESPACE
                  valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
                - name: REFINE_API_KEY_HOSTS
                  value: "refine-*,refine-*.$(POD_NAMESPACE),refine-*.$(POD_NAMESPACE).svc,refine-*.$(POD_NAMESPACE).svc.cluster.local"
          volumes:
            - name: job
              configMap:
                name: "cluster-crystal-ff72c0"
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
