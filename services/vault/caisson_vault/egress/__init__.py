"""Decides and records the gateways' uses of secrets, in batches."""
