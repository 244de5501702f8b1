"""Finds a worker for a VM and reserves capacity there. `model.placement` makes the choice."""
