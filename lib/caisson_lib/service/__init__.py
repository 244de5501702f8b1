"""Runs a service as a process: settings, lock, signals and telemetry."""
