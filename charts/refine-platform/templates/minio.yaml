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
    spec:
      {{- include "platform.pod" (append $part $own) | nindent 6 }}
      containers:
        - name: minio
          {{- include "platform.container" (list . $own.image) | nindent 10 }}
          # On a single drive, a folder is a bucket. The subfolder keeps lost+found out of it.
          command:
            - sh
            - -c
            - 'mkdir -p "$@" && exec minio server /data/buckets --certs-dir /tmp/certs'
            - sh
            {{- range uniq $buckets }}
            - /data/buckets/{{ . }}
            {{- end }}
          env:
            - {name: HOME, value: /tmp}
            - {name: MINIO_BROWSER, value: "off"}
            - {name: MINIO_UPDATE, value: "off"}
            {{- range $name, $key := dict "MINIO_ROOT_USER" "AWS_ACCESS_KEY_ID" "MINIO_ROOT_PASSWORD" "AWS_SECRET_ACCESS_KEY" }}
            - name: {{ $name }}
              valueFrom: {secretKeyRef: {name: {{ include "platform.storeSecret" $ | quote }}, key: {{ $key }}}}
            {{- end }}
          ports: [{name: http, containerPort: 9000}]
          readinessProbe:
            httpGet: {path: /minio/health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 10
          resources: {{ toJson $own.resources }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: {{ $own.volume.existingClaim | default (printf "%s-minio" .Release.Name) | quote }}
        - {name: tmp, emptyDir: {}}
---
{{ include "platform.service" (append $part 9000) }}
---
{{ include "platform.claim" (append $part $own.volume) }}
{{- end }}
