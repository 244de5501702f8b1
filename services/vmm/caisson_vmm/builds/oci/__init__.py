"""Reads an OCI image from a registry or an archive."""
