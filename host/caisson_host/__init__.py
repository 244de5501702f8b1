"""The commands that run an installation on a host: `up`, `down`, `doctor` and the like."""
