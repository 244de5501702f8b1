"""Builds users' templates. The host fetches and stores bytes; only a sandbox interprets them."""
