{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
{{- $ports := dict "scheduler" 8472 "vault" 8473 "worker" 8474 }}
{{- $callers := dict "scheduler" (list "api" "worker") "vault" (list "api" "scheduler" "worker") "worker" (list "api" "scheduler") }}
{{- range $name := list "api" "scheduler" "vault" "worker" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "caisson.metadata" (list $ $name) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "caisson.selector" (list $ $name) | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    {{- if eq $name "api" }}
    - ports: [{port: 8470}, {port: 8471}]
      {{- with $policy.apiFrom }}
      from: {{ toJson . }}
      {{- end }}
    {{- else }}
    - ports: [{port: {{ get $ports $name }}}]
      from:
        {{- range get $callers $name }}
        - {{ include "caisson.peer" (list $ .) }}
        {{- end }}
    {{- end }}
    {{- with $policy.metricsFrom }}
    - ports: [{port: 9470, endPort: 9474}]
      from: {{ toJson . }}
    {{- end }}
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- range $called, $its := $callers }}
    {{- if has $name $its }}
    - ports: [{port: {{ get $ports $called }}}]
      to:
        - {{ include "caisson.peer" (list $ $called) }}
    {{- end }}
    {{- end }}
    {{- if eq $name "worker" }}
    # A second fence behind the gateway's own refusal of private addresses.
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
    {{- end }}
    {{- $more := dict "api" list "worker" $policy.workerEgress }}
    {{- range concat (dig $name $policy.databaseEgress $more) $policy.extraEgress }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
{{- end }}
