"""Where a sandbox has what is neither its template's nor on overlayfs."""

# The agent's disk, read-only.
AGENT = "/run/caisson/agent"
# A folder of the writable disk itself, for what overlayfs cannot hold: other overlays, swap files.
DISK = "/var/lib/caisson/disk"
# Within the agent's disk: a modprobe that needs nothing of the template.
LOAD_MODULE = "usr/sbin/load-module"
