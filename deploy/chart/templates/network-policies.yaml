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
    # To any address, since the resolver may be kube-dns, a cache on the node or the network's own.
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- range $called, $its := $callers }}
    {{- if has $name $its }}
    - ports: [{port: {{ get $ports $called }}}]
      to:
        - {{ include "caisson.peer" (list $ $called) }}
    {{- end }}
    {{- end }}
    {{- if has $name (list "vault" "worker") }}
    # A second fence behind their own refusal of private addresses.
    - to:
        {{- range regexSplit "\\s+" (include "caisson.publicRanges" $) -1 }}
        - ipBlock: {cidr: {{ . }}}
        {{- end }}
      {{- if eq $name "vault" }}
      # Token servers.
      ports: [{port: 443}]
      {{- end }}
    {{- end }}
    {{- $more := dict "api" list "vault" (concat $policy.databaseEgress $policy.vaultEgress) "worker" $policy.workerEgress }}
    {{- range concat (dig $name $policy.databaseEgress $more) $policy.extraEgress }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
{{- end }}
