"""Secrets, the scopes that hold them, and the keys that seal them."""
