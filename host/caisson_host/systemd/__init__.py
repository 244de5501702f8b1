"""Runs an installation as caisson.service."""
