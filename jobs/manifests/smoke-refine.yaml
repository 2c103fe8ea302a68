# jobs/smoke/refine.yaml as a PyTorchJob, rendered from charts/refine-job. It needs the platform, as the
# release `refine`. Put your registry before the image's name, and `kubectl apply -f` this file.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: "smoke-refine-a3116f"
  labels:
    app.kubernetes.io/instance: smoke-refine
    app.kubernetes.io/name: refine-job
    refine/platform: refine
    refine/workload: smoke-refine-a3116f
  # It must outlast the pods, whose ranks save together after the job is deleted.
  annotations: {helm.sh/resource-policy: keep}
spec:
  podSelector: {"matchLabels":{"refine/workload":"smoke-refine-a3116f"}}
  policyTypes: [Ingress]
  ingress:
    # torch, NCCL and vLLM pick their ports as they start.
    - from:
        - podSelector: {"matchLabels":{"refine/workload":"smoke-refine-a3116f"}}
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
  name: "smoke-refine-a3116f"
  labels:
    app.kubernetes.io/instance: smoke-refine
    app.kubernetes.io/name: refine-job
    refine/platform: refine
    refine/workload: smoke-refine-a3116f
  # The platform makes a key that may write there, and nowhere else.
  annotations:
    refine/output: "s3://runs/smoke-refine"
immutable: true
data:
  job.yaml: |
    # Every stage of ReFIne on random weights: it shows that an installation works, and no more.
    name: smoke-refine
    method: refine
    model: tiny:causal
    data: {train: "builtin:arithmetic", eval: "builtin:arithmetic", max_train: 40, max_eval: 8}
    warmup: {learning_rate: 3e-3, batch_size: 4, max_steps: 3, eval_samples: 0}
    traces: {label: probability, max_tokens: 32}
    sft: {learning_rate: 3e-3, batch_size: 4, max_steps: 4, eval_samples: 1}
    grpo: {problems: 10, max_steps: 2, max_completion_length: 32}
    audit: {max_tokens: 32, baselines: [base]}
---
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: "smoke-refine-a3116f"
  labels:
    app.kubernetes.io/instance: smoke-refine
    app.kubernetes.io/name: refine-job
    refine/platform: refine
    refine/workload: smoke-refine-a3116f
  annotations:
    refine/output: "s3://runs/smoke-refine"
    refine/nodes: "2"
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
  # Beside a master, the operator would give each worker an init container that the `restricted`
  # standard refuses. The size is fixed: this only makes one worker's success the job's.
  elasticPolicy: {minReplicas: 2, maxReplicas: 2}
  # ExitCode replaces a pod that ends with 128 or more, and fails the job on any other code.
  pytorchReplicaSpecs:
    Worker:
      replicas: 2
      restartPolicy: ExitCode
      template:
        metadata:
          labels:
            app.kubernetes.io/instance: smoke-refine
            app.kubernetes.io/name: refine-job
            refine/isolated: "true"
            refine/platform: refine
            refine/workload: smoke-refine-a3116f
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
                - "--output=s3://runs/smoke-refine"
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
                requests:
                  cpu: "1"
                  ephemeral-storage: 5Gi
                  memory: 4Gi
              image: "refine:0.2.0"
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
                - secretRef: {name: "smoke-refine-a3116f-job-keys"}
              env:
                - {name: "HOME", value: "/scratch"}
                - {name: "REFINE_JOIN_SECONDS", value: "900"}
                - {name: "REFINE_STALL_SECONDS", value: "1800"}
                - {name: "REFINE_STORE_RETRY_SECONDS", value: "300"}
                - {name: REFINE_METRICS_PORT, value: "9400"}
                - {name: REFINE_GPUS, value: "0"}
                - name: REFINE_NODE_NAME
                  valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
                - {name: REFINE_RUN_LABEL, value: "smoke-refine"}
                - {name: REFINE_SERVER_WAIT_SECONDS, value: "3600"}
                - name: POD_NAMESPACE
                  valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
                - name: REFINE_API_KEY_HOSTS
                  value: "refine-*,refine-*.$(POD_NAMESPACE),refine-*.$(POD_NAMESPACE).svc,refine-*.$(POD_NAMESPACE).svc.cluster.local"
                - {name: PET_MASTER_ADDR, value: "smoke-refine-a3116f-worker-0"}
                - {name: PET_MASTER_PORT, value: "23456"}
                - name: PET_NODE_RANK
                  valueFrom:
                    fieldRef:
                      fieldPath: metadata.labels['training.kubeflow.org/replica-index']
          volumes:
            - name: job
              configMap:
                name: "smoke-refine-a3116f"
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
