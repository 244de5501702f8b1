{{- $this := list . "worker" }}
{{- $worker := .Values.worker }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "caisson.metadata" $this | nindent 2 }}
  annotations: {{ toJson $worker.serviceAccountAnnotations }}
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "caisson.metadata" $this | nindent 2 }}
spec:
  # So that a worker is taking sandboxes again before the next one leaves.
  minReadySeconds: 30
  updateStrategy:
    type: {{ $worker.updateStrategy }}
    {{- if eq $worker.updateStrategy "RollingUpdate" }}
    # Two pods cannot share a node's data directory.
    rollingUpdate: {maxUnavailable: {{ $worker.maxUnavailable }}, maxSurge: 0}
    {{- end }}
  selector:
    matchLabels:
      {{- include "caisson.selector" $this | nindent 6 }}
  template:
    metadata:
      {{- include "caisson.podMetadata" $this | nindent 6 }}
    spec:
      {{- include "caisson.pod" (list . $worker) | nindent 6 }}
      serviceAccountName: {{ include "caisson.name" $this }}
      {{- with $worker.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      # In a pid namespace of the container's, every VM would end with the vmm.
      hostPID: true
      terminationGracePeriodSeconds: {{ add $worker.leaveSeconds 30 }}
      # As a sidecar, netgw is stopped only after the vmm has left.
      initContainers:
        - {{ include "caisson.workerContainer" (list . "netgw") | indent 10 | trim }}
          restartPolicy: Always
          ports:
            - {name: netgw-metrics, containerPort: 9474}
      containers:
        - {{ include "caisson.workerContainer" (list . "vmm") | indent 10 | trim }}
          ports:
            - {name: cluster, containerPort: 8474}
            - {name: metrics, containerPort: 9473}
          # No liveness probe: its failure would run the hook, and empty the worker.
          readinessProbe:
            tcpSocket: {port: cluster}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec:
                command: [caisson, cluster, leave, --timeout, {{ int $worker.leaveSeconds | quote }}]
      volumes:
        {{- include "caisson.settingsVolume" . | nindent 8 }}
        - name: join
          secret: {secretName: {{ quote .Values.secrets.join }}, defaultMode: 0400}
        - name: data
          hostPath: {path: {{ quote $worker.dataDir }}, type: DirectoryOrCreate}
        - name: runtime
          hostPath: {path: {{ quote $worker.runtimeDir }}, type: DirectoryOrCreate}
        {{- range $worker.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
