"""Tenants' data keys: which is current, and which worker may have it."""
