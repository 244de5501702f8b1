"""gRPC between services: serving, dialling, and mutual TLS in a cluster."""
