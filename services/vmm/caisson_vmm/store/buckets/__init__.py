"""Bytes by key: the interface, and its folder and S3 backends."""
