{{- $ports := dict "api" 8470 "scheduler" 8472 "vault" 8473 }}
{{- range $index, $name := list "api" "scheduler" "vault" }}
{{- $this := list $ $name }}
{{- $values := get $.Values $name }}
{{- $secrets := dict "keys" (get $.Values.secrets $name) }}
{{- if eq $name "api" }}
{{- $_ := set $secrets "tls" $.Values.secrets.tls }}
{{- else }}
{{- $_ := set $secrets "database" $.Values.secrets.databaseTls }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "caisson.metadata" $this | nindent 2 }}
spec:
  {{- if not $values.autoscaling.enabled }}
  replicas: {{ $values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- include "caisson.selector" $this | nindent 6 }}
  template:
    metadata:
      {{- include "caisson.podMetadata" $this | nindent 6 }}
    spec:
      {{- include "caisson.pod" (list $ $values) | nindent 6 }}
      {{- include "caisson.unprivilegedPod" . | nindent 6 }}
      topologySpreadConstraints:
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "caisson.selector" $this | nindent 14 }}
        {{- end }}
      containers:
        - name: {{ $name }}
          {{- include "caisson.image" $ | nindent 10 }}
          command: [caisson, serve, {{ $name }}]
          {{- include "caisson.unprivileged" . | nindent 10 }}
          resources: {{ toJson $values.resources }}
          env:
            - {name: CAISSON_CONFIG, value: /caisson/settings/caisson.toml}
            - {name: CAISSON_HOME, value: /caisson/scratch/home}
            - {name: CAISSON_RUNTIME_DIR, value: /caisson/scratch/run}
            - {name: CAISSON_CLUSTER_TLS_DIR, value: /caisson/keys}
            {{- if ne $name "api" }}
            {{- include "caisson.databaseEnv" $ | nindent 12 }}
            {{- end }}
          {{- if and (eq $name "vault") $.Values.secrets.vaultEnv }}
          envFrom:
            - secretRef: {name: {{ $.Values.secrets.vaultEnv | quote }}}
          {{- end }}
          ports:
            - {name: metrics, containerPort: {{ add 9470 $index }}}
            {{- if eq $name "api" }}
            - {name: http, containerPort: 8470}
            - {name: grpc, containerPort: 8471}
          livenessProbe: &probe
            httpGet: {path: /healthz, port: http, scheme: {{ $.Values.secrets.tls | empty | ternary "HTTP" "HTTPS" }}}
            {{- else }}
            - {name: cluster, containerPort: {{ get $ports $name }}}
          # The kubelet has no certificate, so it can only see that the port is open.
          livenessProbe: &probe
            tcpSocket: {port: cluster}
            {{- end }}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 12
          # A service opens its port once it has its database, which may take a failover's time.
          startupProbe:
            <<: *probe
            failureThreshold: 120
          # A replica that has lost its database gets no calls. A restart would not help it.
          readinessProbe:
            httpGet: {path: /ready, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # Until DNS and load balancers have dropped this pod.
            preStop:
              sleep: {seconds: 15}
          volumeMounts:
            - {name: settings, mountPath: /caisson/settings, readOnly: true}
            {{- include "caisson.secretMounts" $secrets | trim | nindent 12 }}
            - {name: scratch, mountPath: /caisson/scratch}
            - {name: tmp, mountPath: /tmp}
            {{- range $values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        {{- include "caisson.settingsVolume" . | nindent 8 }}
        {{- include "caisson.secretVolumes" $secrets | trim | nindent 8 }}
        - {name: scratch, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        {{- range $values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "caisson.metadata" $this | nindent 2 }}
  {{- if eq $name "api" }}
  annotations: {{ toJson $.Values.service.annotations }}
  {{- end }}
spec:
  selector:
    {{- include "caisson.selector" $this | nindent 4 }}
  {{- if eq $name "api" }}
  type: {{ $.Values.service.type }}
  ports:
    - {name: http, port: 8470, targetPort: http, appProtocol: {{ $.Values.secrets.tls | empty | ternary "http" "https" }}}
    - {name: grpc, port: 8471, targetPort: grpc}
  {{- else }}
  # Headless, since callers take turns among the addresses that the name has.
  clusterIP: None
  ports:
    - {name: cluster, port: {{ get $ports $name }}, targetPort: cluster}
  {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "caisson.metadata" $this | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "caisson.selector" $this | nindent 6 }}
{{- if $values.autoscaling.enabled }}
{{- if gt (int $values.replicas) (int $values.autoscaling.maxReplicas) }}
{{- fail (printf "%s.replicas is above %s.autoscaling.maxReplicas. Raise that too." $name $name) }}
{{- end }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "caisson.metadata" $this | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "caisson.name" $this }}}
  minReplicas: {{ $values.replicas }}
  maxReplicas: {{ $values.autoscaling.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ $values.autoscaling.cpuPercent }}}
  behavior:
    # A replica that stops ends the streams that it carries.
    scaleDown:
      stabilizationWindowSeconds: 900
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
{{- end }}
{{- end }}
