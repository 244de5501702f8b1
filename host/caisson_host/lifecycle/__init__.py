"""Starts and stops an installation, and acts as a member of a cluster."""
