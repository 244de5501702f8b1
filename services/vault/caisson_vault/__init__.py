"""Scopes, API keys, secrets, limits, the certificate authority and the audit log."""
