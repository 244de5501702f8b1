"""Reads what a caller gives: arguments and policy files."""
