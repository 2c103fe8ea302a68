{{- if .Values.minio.enabled -}}
{{- $own := .Values.minio -}}
{{- $part := list . "minio" -}}
{{- $buckets := $own.buckets -}}
{{- range list .Values.store.runs .Values.store.uploads }}{{ $buckets = index (splitList "/" .) 2 | append $buckets }}{{ end -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "platform.metadata" $part | nindent 2 }}
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "platform.selector" $part | nindent 6 }}
  template:
    metadata:
      labels: {{- include "platform.selector" $part | nindent 8 }}
        refine/platform: {{ quote .Release.Name }}
      annotations: {kubectl.kubernetes.io/default-container: minio}
    spec:
      serviceAccountName: "{{ .Release.Name }}-issuer"
      {{- include "platform.pod" (append $part $own) | nindent 6 }}
      containers:
        - name: minio
          {{- include "platform.container" (list . $own.image) | nindent 10 }}
          # On a single drive, a folder is a bucket. The subfolder keeps lost+found out of it.
          command:
            - sh
            - -c
            - |
              set -e
              mkdir -p "$@"
              for file in "$MINIO_ROOT_USER_FILE" "$MINIO_ROOT_PASSWORD_FILE"; do
                head -c 20 /dev/urandom | od -An -tx1 | tr -d ' \n' > "$file"
                test -s "$file"
              done
              program=minio
              if command -v silo > /dev/null; then program=silo; fi
              exec "$program" server /data/buckets --certs-dir /tmp/certs
            - sh
            {{- range uniq $buckets }}
            - /data/buckets/{{ . }}
            {{- end }}
          env:
            - {name: HOME, value: /tmp}
            - {name: MINIO_BROWSER, value: "off"}
            - {name: MINIO_UPDATE, value: "off"}
            # The root key is new at each start, and never leaves this pod's memory.
            - {name: MINIO_ROOT_USER_FILE, value: /root-key/user}
            - {name: MINIO_ROOT_PASSWORD_FILE, value: /root-key/password}
          ports: [{name: http, containerPort: 9000}]
          readinessProbe:
            httpGet: {path: /minio/health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 10
          resources: {{ toJson $own.resources }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: root-key, mountPath: /root-key}
            - {name: tmp, mountPath: /tmp}
        - {{- include "issuer.container" . | nindent 10 }}
            - {name: data, mountPath: /data, readOnly: true}
            - {name: root-key, mountPath: /root-key, readOnly: true}
      volumes:
        - {{- include "issuer.token" . | nindent 10 }}
        - {name: root-key, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
        - name: data
          persistentVolumeClaim:
            claimName: {{ $own.volume.existingClaim | default (printf "%s-minio" .Release.Name) | quote }}
        - {name: tmp, emptyDir: {}}
---
{{ include "platform.service" (append $part 9000) }}
---
{{ include "platform.claim" (append $part $own.volume) }}
{{- if $own.disruptionBudget }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "platform.metadata" $part | nindent 2 }}
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "platform.selector" $part | nindent 6 }}
{{- end }}
{{- end }}
