"""Processes that parse for a build, with no root, no files and no sockets of their own.

`archives`, `documents` and `registries` are the programs. The vmm uses `process` and `parser`.
"""
