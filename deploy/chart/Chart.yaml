apiVersion: v2
name: caisson
description: Self-hosted microVM sandboxes for AI agents
type: application
version: 0.1.0
appVersion: 0.1.0
# For sidecar containers and the sleep hook.
kubeVersion: ">=1.30.0-0"
