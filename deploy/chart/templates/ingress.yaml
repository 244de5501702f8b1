{{- if .Values.ingress.enabled }}
{{- $api := list . "api" }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "caisson.metadata" $api | nindent 2 }}
  annotations: {{ toJson .Values.ingress.annotations }}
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
