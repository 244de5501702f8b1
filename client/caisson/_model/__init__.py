"""Parsers and decisions without I/O."""
