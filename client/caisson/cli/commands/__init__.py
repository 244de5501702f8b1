"""A module for each command, or for a few related ones."""
