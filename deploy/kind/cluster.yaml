kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
nodes:
  - role: control-plane
  - role: worker
    labels: {caisson/worker: "true"}
  - role: worker
    labels: {caisson/worker: "true"}
