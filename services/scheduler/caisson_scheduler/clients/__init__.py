"""Calls to workers and to the vault, and the rules for retrying them."""
