"""The guest's Linux: system calls, accounts, volumes, and what follows a restore."""
