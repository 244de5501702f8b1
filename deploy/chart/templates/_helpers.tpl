{{/* The templates that take a list take the root context, and then a component's name. */}}

{{- define "caisson.name" -}}
{{- $release := (first .).Release.Name -}}
{{- $stem := ternary $release (printf "%s-caisson" $release) (contains "caisson" $release) -}}
{{ $stem | trunc 53 | trimSuffix "-" }}-{{ last . }}
{{- end }}

{{- define "caisson.selector" -}}
app.kubernetes.io/name: caisson
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "caisson.metadata" -}}
name: {{ include "caisson.name" . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "caisson.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "caisson.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{/*
A component's settings file. It has only the tables that the component reads, so that a change to
another's does not replace its pods. The migration gets them all, and so checks them all.
*/}}
{{- define "caisson.settings" -}}
{{- $root := first . -}}
{{- $component := last . -}}
{{- $cluster := dict -}}
{{- range list "scheduler" "vault" -}}
  {{- $host := printf "%s.%s.svc" (include "caisson.name" (list $root .)) $root.Release.Namespace -}}
  {{- $_ := set $cluster . $host -}}
{{- end -}}
{{- $api := dict "host" "0.0.0.0" -}}
{{- if $root.Values.secrets.tls -}}
  {{- $_ := merge $api (dict "tls_cert" "/caisson/tls/tls.crt" "tls_key" "/caisson/tls/tls.key") -}}
{{- else if not (dig "api" "behind_tls_proxy" false $root.Values.settings) -}}
  {{- fail "API keys would cross the network in the clear. Set secrets.tls to the name of a kubernetes.io/tls Secret, or settings.api.behind_tls_proxy=true if an Ingress, a load balancer or a mesh ends TLS. See docs/operating/kubernetes.md." -}}
{{- end -}}
{{- $own := dict "cluster" $cluster "api" $api "metrics" (dict "host" "0.0.0.0" "port" 9470) -}}
{{- $settings := mergeOverwrite (deepCopy $root.Values.settings) $own -}}
{{- $readers := dict "api" "api" "scheduler" "scheduler" "vault" "vault" "vmm" "worker" "netgw" "worker" "store" "worker" -}}
{{- range $table, $reader := $readers -}}
  {{- /* The vault reaches token servers as the gateway reaches hosts. */ -}}
  {{- if not (or (has $component (list $reader "migrate")) (eq (print $component " " $table) "vault netgw")) -}}
    {{- $_ := unset $settings $table -}}
  {{- end -}}
{{- end -}}
{{- toToml $settings -}}
{{- end }}

{{/*
The settings travel in the pod, not in a ConfigMap: a pod of the old release keeps its own during an
upgrade, and the migration runs before any ConfigMap would exist.
*/}}
{{- define "caisson.podMetadata" -}}
{{- $values := get (first .).Values (last .) | default dict -}}
labels:
  {{- include "caisson.selector" . | nindent 2 }}
annotations:
  {{- merge (dict "caisson/settings" (include "caisson.settings" .)) ($values.podAnnotations | default dict) | toYaml | nindent 2 }}
{{- end }}

{{- define "caisson.settingsVolume" -}}
- name: settings
  downwardAPI:
    items:
      - path: caisson.toml
        fieldRef: {fieldPath: "metadata.annotations['caisson/settings']"}
{{- end }}

{{/* Takes the root context, and the values that say where the pod runs. */}}
{{- define "caisson.pod" -}}
# A Service named caisson-api would set CAISSON_API_PORT, and unknown CAISSON_ variables.
enableServiceLinks: false
automountServiceAccountToken: false
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
nodeSelector: {{ merge (dict "kubernetes.io/arch" "amd64" "kubernetes.io/os" "linux") (last .).nodeSelector | toJson }}
{{- with (last .).tolerations }}
tolerations: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "caisson.unprivilegedPod" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 8470
  runAsGroup: 8470
  fsGroup: 8470
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "caisson.unprivileged" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "caisson.databaseEnv" -}}
- name: CAISSON_DATABASE_URL
  valueFrom:
    secretKeyRef: {name: {{ .Values.secrets.database | quote }}, key: url}
{{- if .Values.secrets.databaseTls }}
- {name: PGSSLROOTCERT, value: /caisson/database/ca.crt}
{{- end }}
{{- end }}

{{/*
These two take a dict from a folder under /caisson to the name of its Secret, which may be empty.
Each is mounted whole, since a subPath would never see a renewal.
*/}}
{{- define "caisson.secretMounts" -}}
{{- range $folder, $secret := . }}
{{- if $secret }}
- {name: {{ $folder }}, mountPath: /caisson/{{ $folder }}, readOnly: true}
{{- end }}
{{- end }}
{{- end }}

{{- define "caisson.secretVolumes" -}}
{{- range $folder, $secret := . }}
{{- if $secret }}
- name: {{ $folder }}
  secret: {secretName: {{ quote $secret }}, defaultMode: 0440}
{{- end }}
{{- end }}
{{- end }}

{{/* What the vmm's and netgw's containers share. */}}
{{- define "caisson.workerContainer" -}}
{{- $root := first . -}}
{{- $worker := $root.Values.worker -}}
name: {{ last . }}
{{ include "caisson.image" $root }}
command: [caisson, serve, {{ last . }}]
securityContext: {privileged: true, runAsUser: 0, runAsGroup: 0}
resources: {{ (get $worker (last .)).resources | toJson }}
env:
  - {name: CAISSON_CONFIG, value: /caisson/settings/caisson.toml}
  - {name: CAISSON_HOME, value: {{ $worker.dataDir | quote }}}
  - {name: CAISSON_RUNTIME_DIR, value: {{ $worker.runtimeDir | quote }}}
  - {name: CAISSON_CLUSTER_JOIN_TOKEN_FILE, value: /caisson/join/token}
  - name: CAISSON_CLUSTER_WORKER_PREFIX
    valueFrom:
      fieldRef: {fieldPath: spec.nodeName}
{{- with $root.Values.secrets.worker }}
envFrom:
  - secretRef: {name: {{ quote . }}}
{{- end }}
volumeMounts:
  - {name: settings, mountPath: /caisson/settings, readOnly: true}
  - {name: data, mountPath: {{ $worker.dataDir | quote }}}
  # netgw mounts sandboxes' namespaces here, and the vmm enters them.
  - name: runtime
    mountPath: {{ $worker.runtimeDir | quote }}
    mountPropagation: {{ eq (last .) "netgw" | ternary "Bidirectional" "HostToContainer" }}
  {{- if eq (last .) "vmm" }}
  - {name: join, mountPath: /caisson/join, readOnly: true}
  {{- end }}
  {{- range $worker.extraVolumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{/* A network policy's peer. */}}
{{- define "caisson.peer" -}}
{podSelector: {matchLabels: {{ include "caisson.selector" . | fromYaml | toJson }}}}
{{- end }}
