"""Injects secrets into requests, and redacts them from responses."""
