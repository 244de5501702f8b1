"""E2B's control plane."""
