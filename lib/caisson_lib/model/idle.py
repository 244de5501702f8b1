"""What the vmm and netgw must agree on to tell that a sandbox is idle."""

# How long a connection whose bytes are not read counts as use: its silence may be a wait.
REPLY_TIMEOUT_SECONDS = 600
