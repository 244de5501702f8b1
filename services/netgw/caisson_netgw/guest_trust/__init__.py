"""The files and variables that make a guest trust the gateway."""
