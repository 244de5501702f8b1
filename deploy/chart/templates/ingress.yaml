{{- if .Values.ingress.enabled }}
{{- $api := list . "api" }}
{{- $ports := get .Values.ingress.annotations "alb.ingress.kubernetes.io/listen-ports" }}
{{- if not (or .Values.ingress.tls (contains "HTTPS" $ports) (dig "api" "behind_tls_proxy" false .Values.settings)) }}
{{- fail "Clients would reach the Ingress in the clear. Set ingress.tls, or settings.api.behind_tls_proxy=true if something else ends their TLS. See docs/operating/kubernetes.md." }}
{{- end }}
{{- $own := dict }}
{{- $backend := .Values.secrets.tls | empty | ternary "HTTP" "HTTPS" }}
{{- if eq .Values.ingress.className "alb" }}
{{- $_ := set $own "alb.ingress.kubernetes.io/backend-protocol" $backend }}
{{- else if contains "nginx" .Values.ingress.className }}
{{- /* Files are of any size, and commands stream for as long as they run. */}}
{{- range $key, $value := dict "backend-protocol" $backend "proxy-body-size" "0" "proxy-buffering" "off" "proxy-request-buffering" "off" "proxy-read-timeout" "3600" "proxy-send-timeout" "3600" }}
{{- $_ := set $own (print "nginx.ingress.kubernetes.io/" $key) $value }}
{{- end }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "caisson.metadata" $api | nindent 2 }}
  annotations: {{ mergeOverwrite $own .Values.ingress.annotations | toJson }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .Values.ingress.tls }}
  tls: {{ toJson . }}
  {{- end }}
  rules:
    {{- range .Values.ingress.hosts }}
    - host: {{ quote . }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ include "caisson.name" $api }}, port: {name: http}}
    {{- end }}
{{- end }}
