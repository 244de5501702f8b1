"""Putting secrets into requests, and keeping them out of responses."""
