"""The worker as a whole: its heartbeat, health, disk space, certificate and lease."""
