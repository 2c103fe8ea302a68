# jobs/smoke/refine.yaml as a PyTorchJob, rendered from charts/refine-job. It needs the platform, as the
# release `refine`. Put your registry before the image's name, and `kubectl apply -f` this file.
apiVersion: v1
kind: ConfigMap
metadata:
  name: "smoke-refine-2e8688"
  labels:
    app.kubernetes.io/name: refine-job
    app.kubernetes.io/instance: "smoke-refine"
    refine/workload: "smoke-refine-2e8688"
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
  name: "smoke-refine-2e8688"
  labels:
    app.kubernetes.io/name: refine-job
    app.kubernetes.io/instance: "smoke-refine"
    refine/workload: "smoke-refine-2e8688"
  annotations:
    refine/output: "s3://runs/smoke-refine"
    refine/nodes: "2"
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
            app.kubernetes.io/instance: smoke-refine
            app.kubernetes.io/name: refine-job
            refine/platform: refine
            refine/workload: smoke-refine-2e8688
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
                - "--output=s3://runs/smoke-refine"
              ports:
                - {name: metrics, containerPort: 9400}
                - {name: pytorchjob-port, containerPort: 23456}
              resources:
                requests:
                  cpu: "1"
                  memory: 4Gi
              image: "refine:0.1.0"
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
                - {name: REFINE_RUN_LABEL, value: "smoke-refine"}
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
                name: "smoke-refine-2e8688"
                items: [{key: job.yaml, path: job.yaml}]
            - name: files
              emptyDir: {}
            - name: shm
              emptyDir: {medium: Memory, sizeLimit: "8Gi"}
            - name: tmp
              emptyDir: {}
            - name: scratch
              emptyDir: {}
    Worker:
      replicas: 1
      restartPolicy: ExitCode
      template:
        metadata:
          labels:
            app.kubernetes.io/instance: smoke-refine
            app.kubernetes.io/name: refine-job
            refine/platform: refine
            refine/workload: smoke-refine-2e8688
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
                - "--output=s3://runs/smoke-refine"
              ports:
                - {name: metrics, containerPort: 9400}
                - {name: pytorchjob-port, containerPort: 23456}
              resources:
                requests:
                  cpu: "1"
                  memory: 4Gi
              image: "refine:0.1.0"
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
                - {name: REFINE_RUN_LABEL, value: "smoke-refine"}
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
                name: "smoke-refine-2e8688"
                items: [{key: job.yaml, path: job.yaml}]
            - name: files
              emptyDir: {}
            - name: shm
              emptyDir: {medium: Memory, sizeLimit: "8Gi"}
            - name: tmp
              emptyDir: {}
            - name: scratch
              emptyDir: {}
